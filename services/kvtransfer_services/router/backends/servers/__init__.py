"""Backends for engines that serve OpenAI's API themselves: vLLM and SGLang."""
