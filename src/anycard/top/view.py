"""Shows a snapshot: as a screen for a person, or as plain text."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from anycard import terminal
from anycard.hardware import space
from anycard.tables import columns
from anycard.top.readings import Model, Reading
from anycard.top.watch import Snapshot

NOTHING = "Nothing is up. `anycard router` or `anycard up MODEL` starts a server."
HEADINGS = (
    *("SERVER", "MODEL", "STATE", "CARDS", "RAM", "RESERVED", "KV"),
    *("TOK/S", "PROMPT/S", "RUNNING", "WAITING", "UNLOADS"),
)
WORDS = ("SERVER", "MODEL", "STATE")  # The other columns hold numbers.
# On a narrow terminal, these make way for the model's name, in this order.
OPTIONAL = ("PROMPT/S", "CARDS", "SERVER", "UNLOADS", "KV")
MODEL_WIDTH, GAP, BAR_WIDTH = 24, 2, 24
STYLES = {"ready": "green", "loaded": "green", "loading": "yellow", "unknown": "red"}
Row = dict[str, str | None]


def as_text(snapshot: Snapshot) -> str:
    rows = [list(row.values()) for row in _rows(snapshot)]
    memory = [f"{name}: {_share(used, total, how)}" for name, used, total, how in _bars(snapshot)]
    parts = [columns(HEADINGS, rows) if snapshot.servers else NOTHING]
    parts += ["\n".join(lines) for lines in (memory, list(_problems(snapshot))) if lines]
    return "\n\n".join(parts)


def as_screen(snapshot: Snapshot | None, width: int, height: int) -> RenderableType:
    title = Text.assemble(("anycard top", "bold"), ("  q quits", "dim"))
    if snapshot is None:
        return title
    head: list[Text] = [title]
    head += [_line(f"{one.name}  {one.url}", "dim") for one in snapshot.servers]
    head += [_bar(*bar) for bar in _bars(snapshot)]
    head += [_line(problem, "red") for problem in _problems(snapshot)]
    if not snapshot.servers:
        return Group(*head, Text(), Text(NOTHING))
    rows, room = _rows(snapshot), max(height - len(head) - 2, 2)
    if len(rows) <= room:
        return Group(*head, Text(), _table(rows, width))
    more = Text(f"and {len(rows) - room + 1} more", "dim")
    return Group(*head, Text(), _table(rows[: room - 1], width), more)


def _rows(snapshot: Snapshot) -> list[Row]:
    rows = [_row(server, model) for server in snapshot.servers for model in server.models]
    return sorted(rows, key=lambda row: row["STATE"] == "unloaded")


def _row(server: Reading, model: Model) -> Row:
    is_unloaded = model.state == "unloaded"
    cells = (
        server.name,
        terminal.one_line(model.name),
        model.state,
        ",".join(map(str, model.cards)) or None,
        _size(model.ram_bytes),
        _size(model.reserved_bytes),
        _number(model.kv_cache, ".0%"),
        _number(model.tokens_per_s, ".1f"),
        _number(model.prompt_tokens_per_s, ".0f"),
        None if is_unloaded else _number(model.running, "d"),
        None if is_unloaded and not model.waiting else _number(model.waiting, "d"),
        _duration(model.unloads_in_s),
    )
    return dict(zip(HEADINGS, cells, strict=True))


def _table(rows: list[Row], width: int) -> Table:
    """A column that no server fills is left out."""
    always = (*WORDS, "TOK/S", "RUNNING", "WAITING")
    widths = {
        name: max(len(name), *(len(row[name] or "") for row in rows), 0)
        for name in HEADINGS
        if name in always or any(row[name] for row in rows)
    }

    def room_for_model() -> int:
        return width - sum(size + GAP for name, size in widths.items() if name != "MODEL")

    for name in OPTIONAL:
        if room_for_model() < min(widths["MODEL"], MODEL_WIDTH):
            widths.pop(name, None)
    widths["MODEL"] = max(min(widths["MODEL"], room_for_model()), len("MODEL"))
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in widths:
        table.add_column(name, justify="left" if name in WORDS else "right", no_wrap=True)
    for row in rows:
        cells = {name: Text(row[name] or "-") for name in widths}
        cells["MODEL"] = Text(_end_of(row["MODEL"] or "-", widths["MODEL"]))
        cells["STATE"].stylize(STYLES.get(row["STATE"] or "", ""))
        table.add_row(*cells.values(), style="dim" if row["STATE"] == "unloaded" else None)
    return table


def _bars(snapshot: Snapshot) -> Iterator[tuple[str, int, int, str]]:
    if snapshot.ram:
        yield "RAM", snapshot.ram.used_bytes, snapshot.ram.total_bytes, "in use"
    for server in snapshot.servers:
        for device in server.devices:
            yield device.name, device.reserved_bytes, device.total_bytes, "reserved"


def _bar(name: str, used: int, total: int, how: str) -> Text:
    filled = min(round(BAR_WIDTH * used / total), BAR_WIDTH) if total > 0 else 0
    bar = ("━" * filled, "cyan"), ("─" * (BAR_WIDTH - filled), "dim")
    return Text.assemble(*bar, f" {name}: {_share(used, total, how)}", no_wrap=True)


def _problems(snapshot: Snapshot) -> Iterator[str]:
    for server in snapshot.servers:
        if server.problem:
            yield f"{server.name}: {server.problem}"
        for model in server.models:
            if model.last_error:
                yield f"{terminal.one_line(model.name)}: {model.last_error}"


def _line(text: str, style: str) -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")


def _end_of(name: str, width: int) -> str:
    """Models differ more in their names' ends than in their owners."""
    name = name if len(name) <= width else name.rstrip("/").rpartition("/")[2]
    return name if len(name) <= width else f"…{name[1 - width :]}"


def _share(used: int, total: int, how: str) -> str:
    return f"{space.size(used)} of {space.size(total)} {how}"


def _size(count: int | None) -> str | None:
    return None if count is None else space.size(count).replace(" ", "")  # One word, for awk.


def _number(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"
