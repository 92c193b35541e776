"""The bodies of requests. A field is honoured or refused, and never ignored."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from kvtransfer.client import Sampling
from kvtransfer_services.router.tokenizer import Tokenizer

# A constraint also makes pydantic refuse a lone surrogate, which JSON can spell and UTF-8 cannot.
Text = Annotated[str, Field(min_length=0)]
Token = Annotated[int, Field(ge=0, lt=1 << 32)]
Count = Annotated[int, Field(ge=1, lt=1 << 32)]
Stops = Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=64)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    NEUTRAL: ClassVar[Mapping[str, object]] = {}
    """Fields that we do not support, each with the value that asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {k: v for k, v in body.items() if v is not None and v != cls.NEUTRAL.get(k)}


class StreamOptions(Body):
    NEUTRAL = {"continuous_usage_stats": False, "include_obfuscation": False}

    include_usage: bool = False


class GenerationRequest(Body):
    """What completions and chats have in common."""

    NEUTRAL = {
        "best_of": 1,
        "echo": False,
        "frequency_penalty": 0,
        "logit_bias": {},
        "min_p": 0,
        "presence_penalty": 0,
        "repetition_penalty": 1,
        "response_format": {"type": "text"},
        "skip_special_tokens": True,
    }
    PROMPT_FIELD: ClassVar[str]
    DEFAULT_MAX_TOKENS: ClassVar[int | None]

    model: Text | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=1 << 32)] = 0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    stop: Annotated[
        Stops,
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, str | Stops),
    ] = []
    stop_token_ids: list[Token] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: Text = ""
    return_token_ids: bool = False
    user: Text | None = None
    """The client's own label. It asks nothing of the answer."""

    @abstractmethod
    def tokenize(self, tokenizer: Tokenizer) -> list[list[int]]:
        """The tokens of each prompt."""

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def sampling(self, room: int) -> Sampling:
        """`room` is how many tokens fit after the prompt."""
        default = max(self.DEFAULT_MAX_TOKENS or room, self.min_tokens)
        return Sampling(
            max_tokens=self.token_limit or min(default, room),
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            seed=self.seed,
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids,
        )


class CompletionRequest(GenerationRequest):
    NEUTRAL = {**GenerationRequest.NEUTRAL, "suffix": ""}
    PROMPT_FIELD = "prompt"
    DEFAULT_MAX_TOKENS = 16

    prompt: Text | list[Token] | list[Text] | list[list[Token]]

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_message(cls, prompt: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(prompt)
        except ValidationError:
            raise ValueError("must be text or token ids, or a list of either") from None

    def tokenize(self, tokenizer: Tokenizer) -> list[list[int]]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one else given
        return [tokenizer.encode(each) if isinstance(each, str) else each for each in prompts]


class TextPart(Body):
    type: Literal["text"]
    text: Text


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Body):
    NEUTRAL: ClassVar[Mapping[str, object]] = {"annotations": [], "tool_calls": []}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], BeforeValidator(_as_parts, str | list[TextPart])] = []
    name: Text | None = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name for it.
        content = "\n".join(part.text for part in self.content)
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class ChatRequest(GenerationRequest):
    NEUTRAL = {
        **GenerationRequest.NEUTRAL,
        "add_generation_prompt": True,
        "logprobs": False,
        "modalities": ["text"],
        "store": False,
        "tool_choice": "none",
        "tools": [],
        "top_logprobs": 0,
    }
    PROMPT_FIELD = "messages"
    DEFAULT_MAX_TOKENS = None

    messages: Annotated[list[Message], Field(min_length=1)]

    def tokenize(self, tokenizer: Tokenizer) -> list[list[int]]:
        return [tokenizer.encode_chat([message.for_template() for message in self.messages])]
