"""The routes that clients call, and the Responses and Messages APIs of embedded workers."""
