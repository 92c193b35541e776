"""The OpenAI API: its routes, and for embedded workers its bodies, tokenizing and replies."""
