"""One step of one GPU: its OPs and Bytes, its time and its memory."""
