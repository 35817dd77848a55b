"""From a running server's command and metrics to a deployment and its traffic."""
