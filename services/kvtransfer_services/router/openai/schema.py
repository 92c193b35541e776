"""The bodies of requests. A field is honoured or refused, and never ignored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator
from pydantic_core import ValidationError

from kvtransfer.client.values import MAX_LOGPROBS, MAX_SAMPLES
from kvtransfer_services.router.http.limits import MAX_CHOICES, MAX_SETTING_ITEMS
from kvtransfer_services.router.http.responses import FieldError
from kvtransfer_services.router.openai.tokenizer import Tokenizer

# A constraint also makes pydantic refuse a lone surrogate, which JSON can spell and UTF-8 cannot.
Text = Annotated[str, Field(min_length=0)]
Token = Annotated[int, Field(ge=0, lt=1 << 32)]
_Item = TypeVar("_Item")
# Or each wrong item would get an error of its own, a hundred times its size.
Many = Annotated[list[_Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=1 << 32)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Biases = dict[
    Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]
Stops = Annotated[Many[Annotated[str, Field(min_length=1)]], Field(max_length=64)]


class StrictModel(BaseModel):
    """A JSON object that refuses unknown fields, unless their value asks for nothing."""

    model_config = {"extra": "forbid", "frozen": True, "strict": True, "allow_inf_nan": False}

    NEUTRAL: ClassVar[Mapping[str, Sequence[object]]] = {}
    """Fields that we do not support, each with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if len(body) > MAX_SETTING_ITEMS:
            raise ValueError(f"has more than {MAX_SETTING_ITEMS} fields")
        return {k: v for k, v in body.items() if v is not None and v not in cls.NEUTRAL.get(k, ())}


class StreamOptions(StrictModel):
    """When a stream reports its usage."""

    NEUTRAL: ClassVar[Mapping[str, Sequence[object]]] = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class CommonFields(StrictModel):
    NEUTRAL: ClassVar[Mapping[str, Sequence[object]]] = {
        "best_of": [1],
        "include_stop_str_in_output": [False],
        "min_p": [0],
        "response_format": [{"type": "text"}],
        "skip_special_tokens": [True],
    }

    model: Text | None = None
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=1 << 32)] = 0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Biases = Field(default_factory=dict, max_length=MAX_SETTING_ITEMS, fail_fast=True)
    prompt_logprobs: Alternatives | None = None
    stop: Annotated[
        Stops,
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, str | Stops),
    ] = []
    stop_token_ids: Annotated[Many[Token], Field(max_length=MAX_SETTING_ITEMS)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: Annotated[str, Field(max_length=MAX_SETTING_ITEMS)] = ""
    return_token_ids: bool = False
    user: Text | None = None
    """The client's own label. It asks nothing of the answer."""

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class CompletionRequest(CommonFields):
    """The body of /v1/completions."""

    NEUTRAL = {**CommonFields.NEUTRAL, "add_special_tokens": [True], "suffix": [""]}
    PROMPT_FIELD: ClassVar[str] = "prompt"
    DEFAULT_MAX_TOKENS: ClassVar[int | None] = 16

    # The first that fits is taken, where the default would try a long prompt against them all.
    prompt: Text | Many[Token] | Many[Text] | Many[Many[Token]] = Field(union_mode="left_to_right")
    echo: bool = False
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_message(cls, prompt: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(prompt)
        except ValidationError:
            raise ValueError("must be text or token ids, or a list of either") from None

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one else given

    @property
    def characters(self) -> int:
        return sum(len(each) for each in self.prompts if isinstance(each, str))

    def tokenize(self, tokenizer: Tokenizer, most: int) -> Iterator[list[int]]:
        """Yield each prompt's tokens. One with far more than `most` raises TooLongError."""
        for each in self.prompts:
            yield tokenizer.encode(each, most) if isinstance(each, str) else each

    @property
    def num_logprobs(self) -> int | None:
        """How many alternatives the answer's logprobs list, if it has any."""
        return self.logprobs


class TextPart(StrictModel):
    """A piece of a message's content."""

    type: Literal["text"]
    text: Text


def only_text(*kinds: str) -> Callable[[object], object]:
    """Return a validator of content. It makes a part of a string, and names any other kind."""

    def validate(content: object) -> object:
        if isinstance(content, str):
            return [{"type": kinds[0], "text": content}]
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and (kind := part.get("type") or kinds[0]) not in kinds:
                raise ValueError(f"embedded workers take only text, and not {kind!a:.40}")
        return content

    return validate


class ChatMessage(StrictModel):
    """One turn of a chat."""

    NEUTRAL: ClassVar[Mapping[str, Sequence[object]]] = {"annotations": [[]], "tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        Many[TextPart], BeforeValidator(only_text("text"), str | list[TextPart])
    ] = []
    name: Text | None = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name for it.
        content = "\n".join(part.text for part in self.content)
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class ChatRequest(CommonFields):
    """The body of /v1/chat/completions."""

    NEUTRAL = {
        **CommonFields.NEUTRAL,
        "add_generation_prompt": [True],
        "add_special_tokens": [False],
        "echo": [False],
        "function_call": ["none"],
        "functions": [[]],
        "metadata": [{}],
        "modalities": [["text"]],
        "parallel_tool_calls": [False, True],
        "service_tier": ["auto", "default"],
        "store": [False],
        "tool_choice": ["auto", "none"],
        "tools": [[]],
    }
    PROMPT_FIELD: ClassVar[str] = "messages"
    DEFAULT_MAX_TOKENS: ClassVar[int | None] = None
    echo: ClassVar[bool] = False

    messages: Annotated[Many[ChatMessage], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    prompt_cache_key: Text | None = None
    """A hint for routing, which the prompt itself gives better."""
    safety_identifier: Text | None = None
    """OpenAI's newer name for `user`."""

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true")
        return self

    @property
    def prompts(self) -> Sequence[object]:
        return [self.messages]

    @property
    def characters(self) -> int:
        # A template writes something for each message, however empty.
        return sum(32 + sum(len(part.text) for part in each.content) for each in self.messages)

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def tokenize(self, tokenizer: Tokenizer, most: int) -> Iterator[list[int]]:
        yield tokenizer.encode_chat([message.for_template() for message in self.messages], most)


GenerationRequest = CompletionRequest | ChatRequest


def check_choices(prompts: int, n: int) -> None:
    if n > MAX_SAMPLES:
        raise FieldError("n", f"n is {n}; the most is {MAX_SAMPLES}")
    if (choices := prompts * n) > MAX_CHOICES:
        message = f"prompt and n make {choices} choices; the most is {MAX_CHOICES}"
        raise FieldError("prompt", message)
