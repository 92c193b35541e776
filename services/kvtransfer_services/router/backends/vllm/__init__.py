"""The backend for vLLM workers, which read and write the text: a request passes through whole."""
