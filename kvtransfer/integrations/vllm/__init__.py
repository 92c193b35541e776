"""Our connector inside vLLM. Importing this package does not import vLLM."""
