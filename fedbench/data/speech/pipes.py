"""Finding the audio file that a piped `wav.scp` entry decodes. The command is parsed and never run."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import PurePosixPath

STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")
MIN_SAMPLE_RATE = 1000
RATE = r"\d+(\.\d+)?k?"
LOSSLESS_TYPE = "wav|wavpcm|sox|flac|sph"

# The options that leave the audio as fedbench reads it, each with the pattern of its value, or None if it takes none.
Options = Mapping[str, str | None]
DECODER_OPTIONS: dict[str, Options] = {
    "flac": dict.fromkeys(("-c", "-d", "-s", "-f", "--stdout", "--decode", "--silent", "--totally-silent", "--force")),
    "sph2pipe": {"-p": None, "-f": "wav|rif|sph", "-c": "[12]"},
    "cat": {},
}
SOX_OPTIONS: Options = {
    **dict.fromkeys(("-R", "-D", "-G", "-q", "-s", "-2", "-V", "-V0", "-V1", "-V2", "--no-dither", "--ignore-length")),
    "-t": f"{LOSSLESS_TYPE}|mp3|ogg|opus|vorbis",
    "-b": "16|24|32",
    "-e": "si.*|fl.*",  # signed-integer or floating-point
    "-c": r"\d+",
    "-r": RATE,
}
SOX_ALIASES = {"--type": "-t", "--bits": "-b", "--encoding": "-e", "--channels": "-c", "--rate": "-r"}
SOX_EFFECT = re.compile(
    rf"remix (?P<channel>[1-9]\d*) |(?P<mono>remix -|channels 1) |rate (-[qlmhv] )?(?P<rate>{RATE}) |dither "
)
FFMPEG_OPTIONS: Options = {
    **dict.fromkeys(("-nostdin", "-hide_banner", "-nostats", "-y", "-vn")),
    **dict.fromkeys(("-i", "-v", "-loglevel", "-threads", "-ab", "-b:a"), ".+"),  # PCM ignores the bit rate
    **dict.fromkeys(("-acodec", "-c:a", "-codec:a"), "pcm_(s16|s24|s32|f32)le"),
    "-f": LOSSLESS_TYPE,
    "-ar": RATE,
    "-ac": "[12]",
    "-map_channel": r"0\.0\.\d+",
}


@dataclass(frozen=True)
class AudioSource:
    """The file that a command reads, and the channel selection, downsampling and downmixing that it applies."""

    path: str
    channel: int | None = None  # from 0
    max_sample_rate: int | None = None
    is_downmixed: bool = False


def parse_pipe(entry: str) -> AudioSource:
    """Return what the commands of `entry` read, and how they change it.

    Raises:
        ValueError: They do more than decode, resample, downmix or select a channel.
    """
    lexer = shlex.shlex(re.sub(r"\s2>\s*/dev/null", "", entry), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    stages = [_parse_stage(*tokens) for is_pipe, tokens in groupby(lexer, "|".__eq__) if not is_pipe]
    if not stages or any((stage.path in STANDARD_STREAMS) != bool(index) for index, stage in enumerate(stages)):
        raise ValueError("the first command, and no other, must read a file")
    channel = next((stage.channel for stage in stages if stage.channel is not None or stage.is_downmixed), None)
    rate = min((stage.max_sample_rate for stage in stages if stage.max_sample_rate), default=None)
    return AudioSource(stages[0].path, channel, rate)


def _parse_stage(program: str, *arguments: str) -> AudioSource:
    name = PurePosixPath(program).name
    if name == "sox":
        return _parse_sox(list(arguments))
    if name == "ffmpeg":
        return _parse_ffmpeg(list(arguments))
    if name not in DECODER_OPTIONS:
        raise ValueError(f"{name} is not one of sox, ffmpeg, {', '.join(DECODER_OPTIONS)}")
    path, options = _parse_file_and_options(name, list(arguments), DECODER_OPTIONS[name])
    return AudioSource(path, int(options["-c"]) - 1 if options.get("-c") else None)  # flac's -c takes no value


def _pop_options(program: str, arguments: list[str], allowed: Options) -> dict[str, str]:
    """Remove and return the options that precede the next positional argument."""
    options: dict[str, str] = {}
    while arguments and arguments[0].startswith("-") and arguments[0] != "-":
        option = arguments.pop(0)
        if option not in allowed and option[:2] in allowed:  # a joined value, as in -r16000, or flags, as in -cds
            arguments.insert(0, option[2:] if allowed[option[:2]] else f"-{option[2:]}")
            option = option[:2]
        if option not in allowed:
            raise ValueError(f"{program}'s option {option} is not supported")
        pattern = allowed[option]
        value = arguments.pop(0) if pattern and arguments else ""
        if (pattern and not re.fullmatch(pattern, value)) or options.setdefault(option, value) != value:
            raise ValueError(f"{program}'s option {option} {value} is not supported")
    return options


def _parse_file_and_options(program: str, arguments: list[str], allowed: Options) -> tuple[str, dict[str, str]]:
    options = _pop_options(program, arguments, allowed)
    path = arguments.pop(0) if arguments else "-"
    options |= _pop_options(program, arguments, allowed)
    if arguments:
        raise ValueError(f"{program} has the extra argument {arguments[0]}")
    return path, options


def _parse_rate(text: str | None) -> int | None:
    if not text:
        return None
    if (rate := round(float(text.replace("k", "e3")))) < MIN_SAMPLE_RATE:
        raise ValueError(f"the sample rate {text} is below {MIN_SAMPLE_RATE}")
    return rate


def _parse_sox(arguments: list[str]) -> AudioSource:
    """The syntax is: input options, input, output options, output, effects."""
    arguments = [SOX_ALIASES.get(argument, argument) for argument in arguments]
    input_options = _pop_options("sox", arguments, SOX_OPTIONS)
    path = arguments.pop(0) if arguments else "-"
    options = _pop_options("sox", arguments, {**SOX_OPTIONS, "-t": LOSSLESS_TYPE})
    if "-r" in input_options:
        raise ValueError("sox's option -r before the input overrides the file's sample rate")
    if not arguments or arguments.pop(0) not in STANDARD_STREAMS:
        raise ValueError("sox must read one input and write to standard output")
    effects = "".join(f"{argument} " for argument in arguments)
    channel, is_downmixed, rates = None, False, [options.get("-r")]
    while effects:
        if not (effect := SOX_EFFECT.match(effects)):
            raise ValueError(f"sox's effect {effects.strip()!r} is not supported")
        if effect["channel"] and not is_downmixed:
            channel = int(effect["channel"]) - 1
        is_downmixed |= bool(effect["channel"] or effect["mono"])
        rates.append(effect["rate"])
        effects = effects[effect.end() :]
    rate = min(filter(None, map(_parse_rate, rates)), default=None)
    return AudioSource(path, channel, rate, is_downmixed or options.get("-c") == "1")


def _parse_ffmpeg(arguments: list[str]) -> AudioSource:
    output, options = _parse_file_and_options("ffmpeg", arguments, FFMPEG_OPTIONS)
    if "-i" not in options or output not in STANDARD_STREAMS:
        raise ValueError("ffmpeg must read one input and write to standard output")
    channel = int(options["-map_channel"].rpartition(".")[2]) if "-map_channel" in options else None
    return AudioSource(options["-i"], channel, _parse_rate(options.get("-ar")), options.get("-ac") == "1")
