"""The bodies of requests. A field is honoured or refused, and never ignored."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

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
from kvtransfer.client.values import MAX_LOGPROBS, MAX_SAMPLES
from kvtransfer_services.router.http.errors import FieldError
from kvtransfer_services.router.http.limits import MAX_SETTING_ITEMS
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

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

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


class GenerationRequest(StrictModel):
    """What completions and chats have in common."""

    NEUTRAL: ClassVar[Mapping[str, Sequence[object]]] = {
        "best_of": [1],
        "include_stop_str_in_output": [False],
        "min_p": [0],
        "response_format": [{"type": "text"}],
        "skip_special_tokens": [True],
    }
    PROMPT_FIELD: ClassVar[str]
    DEFAULT_MAX_TOKENS: ClassVar[int | None]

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
    @abstractmethod
    def prompts(self) -> Sequence[object]:
        """The prompts as they were given."""

    @property
    @abstractmethod
    def characters(self) -> int:
        """How much text there is to tokenize."""

    @abstractmethod
    def tokenize(self, tokenizer: Tokenizer, most: int) -> Iterator[list[int]]:
        """Yield each prompt's tokens. One with far more than `most` raises TooLongError."""

    @property
    @abstractmethod
    def num_logprobs(self) -> int | None:
        """How many alternatives the answer's logprobs list, if it has any."""

    @property
    def echoes(self) -> bool:
        return False

    @property
    def num_prompt_logprobs(self) -> int | None:
        """How many alternatives the prompt's logprobs list. Two fields can ask for them."""
        asked = (self.prompt_logprobs, self.num_logprobs if self.echoes else None)
        return max((count for count in asked if count is not None), default=None)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def sampling(self, room: int, seed: int) -> Sampling | None:
        """Return the sampling for a prompt with `room` tokens after it, or None to only score."""
        if self.token_limit == 0:
            return None
        default = max(self.DEFAULT_MAX_TOKENS or room, self.min_tokens)
        return Sampling(
            max_tokens=self.token_limit or min(default, room),
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            seed=seed,
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            logprobs=self.num_logprobs,
        )


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

    NEUTRAL = {**GenerationRequest.NEUTRAL, "add_special_tokens": [True], "suffix": [""]}
    PROMPT_FIELD = "prompt"
    DEFAULT_MAX_TOKENS = 16

    # The first that fits is taken, where the default would try a long prompt against them all.
    prompt: Text | Many[Token] | Many[Text] | Many[Many[Token]] = Field(union_mode="left_to_right")
    echo: bool = False
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_message(cls, prompt: Any, validate: ValidatorFunctionWrapHandler) -> Any:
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
        for each in self.prompts:
            yield tokenizer.encode(each, most) if isinstance(each, str) else each

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class TextPart(StrictModel):
    """A piece of a message's content."""

    type: Literal["text"]
    text: Text


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatMessage(StrictModel):
    """One turn of a chat."""

    NEUTRAL: ClassVar[Mapping[str, Sequence[object]]] = {"annotations": [[]], "tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Many[TextPart], BeforeValidator(_as_parts, str | list[TextPart])] = []
    name: Text | None = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name for it.
        content = "\n".join(part.text for part in self.content)
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class ChatRequest(GenerationRequest):
    """The body of /v1/chat/completions."""

    NEUTRAL = {
        **GenerationRequest.NEUTRAL,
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
    PROMPT_FIELD = "messages"
    DEFAULT_MAX_TOKENS = None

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
