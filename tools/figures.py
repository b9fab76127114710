"""Write the benchmarks page, and the index's headline table, from the file that `lmbook bench --record` keeps."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
RESULTS, PAGE, INDEX = "nbs/reference/benchmarks.json", "nbs/reference/benchmarks.ipynb", "nbs/index.ipynb"
HEADLINE = "## How good, how fast"

# What others have published. These are the only figures that are typed in.
NANOGPT_CPU, NANOGPT_A100, BANKING77_BERT = "1.88", "1.4697", "93.66%"
PUBLISHED = {
    ("pretrain", "shakespeare"): f"nanoGPT's published losses are {NANOGPT_CPU} for its CPU recipe and {NANOGPT_A100} "
    "on an A100. It predicts characters and lmbook predicts tokens, so both are counted per character.",
    ("classify", "banking77"): f"Their paper's published accuracy, for a fine-tuned BERT, is {BANKING77_BERT}.",
}
RASCHKA = "are model-written, and come from Sebastian Raschka's *LLMs from Scratch*; the split is our own."
CREDITS = {  # by a file's name, up to its first dot
    "shakespeare": "The text is Andrej Karpathy's Tiny Shakespeare, cut in two as nanoGPT cuts it.",
    "emma": "The text is Jane Austen's *Emma*, from Project Gutenberg, and the test is its last tenth.",
    "nl2bash": "The pairs are NL2Bash, by Xi Victoria Lin and others. The split is our own, so scores do not compare "
    "with their paper's.",
    "scan": "The pairs are SCAN, by Brenden Lake and Marco Baroni, with each action renamed to one word.",
    "banking77": "The texts are BANKING77, labelled by Iñigo Casanueva and others at PolyAI, in its official split.",
    "instruct": f"The instructions {RASCHKA}",
    "polite": f"The more and less polite answers {RASCHKA}",
    "sums": "The sums are generated.",
}


class Section(NamedTuple):
    """How one benchmark is shown. A column is a heading and a format for a row; one that no row fills is left out."""

    title: str
    method: str
    columns: Mapping[str, str]
    turned: bool = False  # each row becomes a column, which keeps a table of few rows narrow


def race(title: str, method: str, scores: Mapping[str, str]) -> Section:
    times = {"": "{contender}", "Seconds": "{seconds:,.0f}", "Against lmbook's time": "{times_lmbook:.2f}×"}
    return Section(title, method, {**times, **scores, "Peak GiB": "{peak_gib:.1f}"}, turned=True)


NATS = {"Nats per character": "{nats_per_char:.3f}"}
GROWTH = {"Measure": "{measure}", "First": "{first:,}", "Second": "{second:,}", "Ratio": "{ratio:.2f}"}
SECTIONS = {
    "pretrain": Section(
        "Training from scratch",
        "`lmbook train --time`, from an empty cache. Budgets are multiples of **B**, the time that the steps of "
        "nanoGPT's CPU recipe take on the same machine. Fewer nats are better. The best rate is that of one large "
        "matrix multiplication.",
        {"Budget": "{budget}", "Seconds": "{seconds:,.1f}", "Of those, starting": "{start_seconds:.1f}", **NATS}
        | {
            "Spread of seeds": "{spread:.3f}",
            "GFLOP/s": "{gflops:,.0f}",
            "Share of the best rate": "{share_of_peak:.0%}",
        }
        | {"Peak MiB": "{peak_mib:,}"},
        turned=True,
    ),
    "ablation": Section(
        "What each idea bought",
        "The same time for `lmbook train`, without one idea. The `modern` row includes the kernels and the spelling, "
        "which need it. Speed pays while there is text left to read, and the brakes on over-fitting once it has come "
        "round many times. A gap smaller than that between two seeds means nothing.",
        {"Without": "{without}", **NATS, "Worse by": "{bought:z.3f}", "Spread of seeds": "{spread:.3f}"},
    ),
    "finetune": race(
        "Fine-tuning on text",
        "One epoch, on every weight. The *usual* recipe is `Trainer` as tutorials set it. The *tuned* one has an "
        "expert's switches: fused AdamW and GELU, no dropout and no gradient checkpointing.",
        {**NATS, "Tokens trained on": "{token_share:.0%}"},
    ),
    "chat": race(
        "Tuning a chat model",
        "Both sides train every weight, on the same rows and for the same steps. TRL has its fast switches on: fused "
        "AdamW, no gradient checkpointing, and for `finetune` and `dpo`, batches of like length. Each side has its "
        "own learning rate and default loss. Runs this short, and tests this small, cannot say which learns better.",
        {"Steps": "{steps}", "Nats per token": "{nats_per_token:.3f}", "Reward": "{reward:.3f}"}
        | {"The same, before tuning": "{untuned:.3f}", "Pairs ranked rightly": "{accuracy:.0%}"}
        | {"Nats gained on chosen answers": "{chosen_gain:z.1f}"},
    ),
    "seq2seq": race(
        "Sequence to sequence",
        "One epoch against `Seq2SeqTrainer`, or with `--time`, lmbook alone. The *usual* recipe is that of tutorials, "
        "and the *tuned* one has batches of like length and no dropout. A higher chrF is better. lmbook's time "
        "includes mending the tokenizer, and marking the pairs that it holds out.",
        {"chrF": "{chrf:.1f}", "Exactly right": "{exact_match:.1%}"}
        | {"Targets that the tokenizer can spell": "{targets_back:.1%}", "Pairs trained on": "{pair_share:.0%}"},
    ),
    "classify": race(
        "Classifying",
        "The same epochs against a *tuned* `Trainer`, or with `--time`, lmbook alone. The `Trainer` has batches of "
        "like length, and trains every layer under a head that starts at random. lmbook fits the head first and leaves "
        "the lowest layers as they are, and its time includes its report.",
        {"Accuracy": "{accuracy:.1%}"},
    ),
    "generate": Section(
        "Generating",
        "Rates are tokens a second, and leave out loading. In int8 the baseline is llama.cpp, on our own q8_0 export; "
        "a build for the processor at hand can be much faster than a generic one. In fp32 it is stock `transformers`.",
        {"Work": "{work}", "lmbook": "{lmbook:,.1f}", "Baseline": "{baseline:,.1f} ({against})"}
        | {"Ratio": "{ratio:#.4g}", "Same text": "{same_text}"},
    ),
    "serve": Section(
        "Serving",
        "`lmbook serve`, asked over HTTP by one client and then by many. The last rows are one long run of short "
        "requests, in which memory should stay flat.",
        {"Clients": "{clients}", "Requests": "{requests:,} of {work}", "Lost": "{lost}"}
        | {"Tokens a second": "{tokens_per_second:,.0f}", "MiB": "{mib:,.0f}"},
    ),
    "memory": Section(
        "Little memory",
        "`lmbook finetune --preset low-memory`, on a GPT-2 with random weights. By default it has gpt2-large's shape.",
        {"Parameters": "{parameters:,}", "Tokens in a row": "{block_size:,}", "Peak GiB": "{peak_gib:.1f}"}
        | {"Weights and gradients alone": "{weights_and_gradients_gib:.1f}"},
    ),
    "data": Section(
        "A large corpus",
        "A few steps of `lmbook train`, on a small corpus and then a large one. lmbook's tokenizing includes reading, "
        "fingerprinting, splitting and writing, while `tokenizers` starts from text in memory. That rate is the "
        "noisiest measure on this page.",
        {"Text": "{text}", **GROWTH},
    ),
    "rows": Section(
        "Many rows",
        "A few steps of a miniature model, on made-up chats or pairs, and then on many more.",
        {"Job": "{job}", **GROWTH},
    ),
    "saving": Section(
        "Saving",
        "What a default run of `lmbook train` spends on work other than training.",
        {"Work": "{work}", "Seconds": "{seconds:.2f}", "Share": "{percent:.1f}%"},
    ),
    "watching": Section(
        "Watching",
        "What an open studio, in a browser on the same cores, takes from training, and how it bears a very long run.",
        {"Measure": "{measure}", "Value": "{value:,}"},
    ),
}


@dataclass
class Table:
    """What one command measured."""

    command: str
    rows: list[dict[str, Any]]

    def __post_init__(self) -> None:
        self.name, *self.words = shlex.split(self.command)[2:]
        self.data = next((stem for word in self.words if (stem := word.partition(".")[0]) in CREDITS), "")

    def option(self, name: str) -> Any:
        """The value of `--name` in the command, or else its default. None if the benchmark has no such option."""
        if f"--{name}" in self.words:
            return self.words[self.words.index(f"--{name}") + 1]
        parameter = signature(import_module(f"lmbook.bench.{self.name}").benchmark).parameters.get(name)
        return parameter and parameter.default

    @property
    def model(self) -> str:
        return str(self.option("model") or "").rpartition("/")[2]

    @property
    def unit(self) -> float:
        """B in seconds, from the longest budget of `pretrain`, which has a name such as "B/12" or "3 B"."""
        name, seconds = self.rows[-1]["budget"], self.rows[-1]["budget_seconds"]
        return seconds * float(name[2:]) if name.startswith("B/") else seconds / float(name[:-2])


def markdown(lines: Sequence[Sequence[str]]) -> str:
    """A table whose first line is its headings."""
    return "\n".join(f"| {' | '.join(line)} |" for line in [lines[0], ["---"] * len(lines[0]), *lines[1:]])


def drawn(section: Section, rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(form: str, row: Mapping[str, Any]) -> str:
        known = {key: ("no", "yes")[v] if isinstance(v, bool) else v for key, v in row.items() if v is not None}
        try:
            return form.format_map(known)
        except KeyError:
            return ""

    columns = [[heading, *(cell(form, row) for row in rows)] for heading, form in section.columns.items()]
    columns = [column for column in columns if any(column[1:])]
    return markdown(columns if section.turned else list(zip(*columns, strict=True)))


def paragraphs(section: Section, table: Table, notes: str) -> Iterator[str]:
    """One command, what it ran on, and what it measured."""
    rows, seeds = table.rows, int(table.option("seeds") or 1)
    yield f"```sh\n{table.command}\n```"
    said = [
        table.model and f"The model is {table.model}.",
        notes,
        "--no-kernels" in table.words and "This is how a machine with no C compiler trains.",
        table.name == "pretrain" and f"B is {table.unit:,.0f} s.",
        seeds > 1 and f"Figures are medians of {seeds} seeds.",
    ]
    yield " ".join(sentence for sentence in said if isinstance(sentence, str) and sentence)
    if seeds == 1:
        rows = [row | {"spread": None} for row in rows]
    if len(rows) == 1:
        rows = [rows[0] | {"times_lmbook": None}]
    for model in dict.fromkeys(row.get("model") for row in rows):
        own = [row for row in rows if row.get("model") == model]
        yield f"`{model}`, with {own[0]['parameters']:,} parameters:" if model else ""
        yield drawn(section, own)


def hardware(machine: Mapping[str, Any]) -> str:
    """What the figures need."""
    if machine["device"] != "cpu":
        return f"These are {machine['precision']} figures from one {machine['device']}."
    said = f"These are {machine['precision']} figures from {machine['cores']} CPU cores with {machine['instructions']}"
    other = " Processors with bf16 take another, faster path, which is not measured here."
    return f"{said} and no GPU, where gcc built lmbook's kernels.{other * (machine['precision'] == 'fp32')}"


def page(machine: Mapping[str, Any], tables: Sequence[Table]) -> dict[str, str]:
    """The cells of the benchmarks page, by their ids."""
    cells = {
        "title": "# Benchmarks\n\n"
        "> How good a model you get for your minutes, with the commands to measure it yourself.",
        "machine": f"{hardware(machine)} The machine is a shared server: {machine['processor']}, "
        f"{machine['system']}, with PyTorch {machine['torch']}.\n\n"
        "Times are for whole commands, from start to exit, and memory leaves out mapped files. Scores come from stock "
        "`transformers`, on test data that took no part in training ([method](../source/bench/harness.ipynb)). Unless "
        "it says otherwise, a figure is from one run with one seed, and a shared machine's speed wanders.",
    }
    for name, section in SECTIONS.items():
        parts, credited = list[str](), set[str]()
        for table in (table for table in tables if table.name == name):
            notes = [CREDITS.get(table.data), PUBLISHED.get((name, table.data))] * (table.data not in credited)
            parts += filter(None, paragraphs(section, table, " ".join(filter(None, notes))))
            credited.add(table.data)
        if parts:
            method = f"{section.method} ([Method](../source/bench/{name}.ipynb).)"
            cells[name] = "\n\n".join([f"## {section.title}", method, *parts])
    cells["try-it"] = (
        "## Try it\n\nCut a text of your own in two, and give both parts to `lmbook bench pretrain --seeds 1 --budget "
        "0.125`. `lmbook bench --help` lists every benchmark, and `--record FILE` keeps a table in a file of your own."
        "\n\n<!-- `make figures` writes this page, from benchmarks.json and tools/figures.py. -->"
    )
    return cells


def raced(table: Table, work: str, score: str = "") -> list[str]:
    """A race in one line: lmbook, and then every baseline with its ratio."""
    names, (ours, *others) = {"tuned": "tuned Trainer", "usual": "usual recipe"}, table.rows
    theirs = (
        f"{names.get(row['contender'], row['contender'])}: "
        + f"{{seconds:,.0f}} s ({{times_lmbook:.1f}}×){score}".format_map(row)
        for row in others
    )
    return [f"{table.model}, {work}", f"{{seconds:,.0f}} s{score}".format_map(ours), "; ".join(theirs)]


def is_one_row(work: str) -> bool:
    """Whether `work` is writing one text with the kernels."""
    return work.startswith("1 row") and not work.endswith("no kernels")


def highlights(table: Table) -> Iterable[list[str]]:
    """The lines that `table` gives the headline."""
    rows, is_race = table.rows, len(table.rows) > 1
    if (table.name, table.data) == ("pretrain", "shakespeare") and "--no-kernels" not in table.words:
        published = (
            f"nanoGPT's CPU recipe: about {table.unit:,.0f} s here, {NANOGPT_CPU} (published)",
            f"nanoGPT on an A100: {NANOGPT_A100} (published)",
        )
        for row, theirs in zip([rows[0], *rows[1:][-1:]], published, strict=False):
            ours = f"{row['seconds']:,.0f} s, {row['nats_per_char']:.2f} nats per character"
            yield ["Tiny Shakespeare, from scratch", ours, theirs]
    elif table.name == "finetune":
        yield raced(table, f"one epoch of {int(table.option('size')) / 1000:g} kB", ", {nats_per_char:.3f} nats")
    elif table.name == "chat":
        job, score = {
            "finetune": ("fine-tuning", ", {nats_per_token:.2f} nats"),
            "dpo": ("DPO", ", {accuracy:.0%} right"),
            "grpo": ("GRPO", ", reward {reward:.2f}"),
        }[table.words[0]]
        yield raced(table, f"{rows[0]['steps']} steps of {job}", score)
    elif table.name == "seq2seq" and is_race:
        yield raced(table, f"one epoch of {int(table.option('pairs')):,} pairs", ", chrF {chrf:.0f}")
    elif (table.name, table.data) == ("classify", "banking77"):
        work, ours, theirs = raced(table, "classifying BANKING77", ", {accuracy:.1%} right")
        yield [work, ours, theirs or f"its paper's BERT: {BANKING77_BERT} (published)"]
    elif table.name == "generate":
        for row in rows:
            if row["model"] == table.option("pretrained") and row["baseline"] and is_one_row(row["work"]):
                work = f"{row['model'].rpartition('/')[2]}, writing in {row['work'].split()[-1]}"
                theirs = f"{row['against']}: {row['baseline']:,.0f}"
                yield [work, f"{row['lmbook']:,.0f} tokens a second", theirs]


def headline(machine: Mapping[str, Any], tables: Sequence[Table]) -> str:
    """The cell of the index, and so the part of the README, that has figures."""
    lines = [line for name in SECTIONS for table in tables if table.name == name for line in highlights(table)]
    return (
        f"{HEADLINE}\n\n{hardware(machine)} Seconds are for whole commands, and fewer nats are better. "
        "[Benchmarks](reference/benchmarks.ipynb) has the methods and the rest.\n\n"
        + markdown([["Work", "lmbook", "For comparison"], *lines])
    )


def outdated(root: Path = ROOT) -> dict[Path, str]:
    """The notebooks that disagree with the results, each with the text that it should have."""
    texts = {name: (root / name).read_text(encoding="utf-8") for name in (RESULTS, PAGE, INDEX)}
    results, notebooks = json.loads(texts[RESULTS]), {name: json.loads(texts[name]) for name in (PAGE, INDEX)}
    tables = [Table(command, table["rows"]) for command, table in results["tables"].items()]
    for table in tables:
        if table.name not in SECTIONS:
            raise SystemExit(f"There is no section for `{table.command}`. Add one to SECTIONS in tools/figures.py.")
    notebooks[PAGE]["cells"] = [
        {"cell_type": "markdown", "id": key, "metadata": {}, "source": text.splitlines(keepends=True)}
        for key, text in page(results["machine"], tables).items()
    ]
    [cell] = (cell for cell in notebooks[INDEX]["cells"] if "".join(cell["source"]).startswith(HEADLINE))
    cell["source"] = headline(results["machine"], tables).splitlines(keepends=True)
    return {
        root / name: json.dumps(notebook, indent=1, ensure_ascii=False, sort_keys=True) + "\n"
        for name, notebook in notebooks.items()
        if notebook != json.loads(texts[name])
    }


if __name__ == "__main__":
    for path, text in outdated().items():
        path.write_text(text, encoding="utf-8", newline="\n")
