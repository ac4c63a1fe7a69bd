"""The examples' choice of a model: `--model`, or the variable ACTORKIT_MODEL."""

import os

from actorkit.agents import Model, OpenAIModel, ProviderModel

HOW_TO_GET_ONE = """\
This needs a language model that can call tools. Name one with --model, or in ACTORKIT_MODEL:

  openai:NAME                with OPENAI_API_KEY set
  anthropic:NAME             with ANTHROPIC_API_KEY set
  google:NAME                with GOOGLE_API_KEY set; other providers are in docs/guides/models.md
  ollama:qwen3               free, on this machine: install Ollama, then `ollama pull qwen3`,
                             and serve it with OLLAMA_CONTEXT_LENGTH=16384
  http://127.0.0.1:8080/v1   a local server: `llama-server --jinja -c 16384 -m MODEL.gguf`;
                             for vLLM, add #NAME"""

LOCAL_WINDOW = 16_384


def model_named(choice: str | None) -> Model:
    """Exits with advice if there is none."""
    choice = (choice or os.environ.get("ACTORKIT_MODEL", "")).strip()
    provider, _, name = choice.partition(":")
    provider = provider.lower()
    try:
        if provider in ("http", "https"):
            url, _, name = choice.partition("#")
            return OpenAIModel(name or "local", base_url=url, window=LOCAL_WINDOW)
        if provider == "ollama" and name:
            return OpenAIModel(name, base_url="http://127.0.0.1:11434/v1", window=LOCAL_WINDOW)
        if name:
            variable = f"{provider.upper()}_API_KEY"
            if provider in ("openai", "anthropic", "google") and not os.environ.get(variable):
                raise SystemExit(f"{variable} is not set.\n\n{HOW_TO_GET_ONE}")
            return ProviderModel(f"{provider}:{name}")
    except ImportError as error:
        raise SystemExit(str(error)) from None
    except ValueError as error:
        raise SystemExit(f"{error}\n\n{HOW_TO_GET_ONE}") from None
    raise SystemExit(HOW_TO_GET_ONE)
