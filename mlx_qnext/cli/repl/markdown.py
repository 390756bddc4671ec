"""Markdown as styled terminal lines, with every word of its source.

A parser may drop text, such as the cells that a table's header has no column for. So each block
is compared with its source after it is drawn, and is shown as written if anything is missing.
"""

import re
from collections import Counter
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode as Node
from rich import box
from rich.console import Console, JustifyMethod, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from mlx_qnext.cli.terminal import harmless

Line = list[Segment]

_NARROWEST = 12  # Columns. Nested blocks are not indented beyond this.
_MARKUP = re.compile(r"""[\s#*_~`>|+=:<\[\]()"'\\-]""")
_OPERAND = re.compile(r"[A-Za-z0-9)\]]$")
_CODE_SPAN = re.compile(r"(?<!`)(`+)[^`\n]+\1")
_PIPE = "\x01"  # Stands for a | inside backticks, which would otherwise end a table's cell.
_STYLES = {"em": "italic", "strong": "bold", "s": "strike"}
_ALIGNMENTS: dict[object, JustifyMethod] = {
    "text-align:right": "right",
    "text-align:center": "center",
}


class _Parser(MarkdownIt):
    def normalizeLink(self, url: str) -> str:
        return url

    def normalizeLinkText(self, link: str) -> str:
        return link


# HTML, link definitions, entities and LaTeX's backslashes stay text. An image is "!" and a link.
_PARSER = (
    _Parser("commonmark", {"html": False, "maxNesting": 64})
    .enable(["strikethrough", "table"])
    .disable(["reference", "escape", "entity", "image"])
)


def render_markdown(console: Console, text: str) -> list[Line]:
    source = harmless(text).split("\n")
    blocks = Node(_parse(source)).children
    # Each block answers for the source up to the next one, so no line is left unchecked.
    starts = [0, *(block.map[0] for block in blocks[1:] if block.map), len(source)]
    drawn = []
    for block, (start, stop) in zip(blocks, pairwise(starts), strict=False):
        lines, written = _block(console, block, console.width), "\n".join(source[start:stop])
        if _characters(written) - _characters("".join(s.text for line in lines for s in line)):
            lines = _lines(console, Text(written.strip("\n")), console.width)
        drawn.append(lines)
    return _spaced(drawn)


def split_finished(text: str) -> tuple[str, str]:
    """The blocks that no further text can change, and the rest."""
    lines = text.split("\n")
    # The last line is left out: until it ends, it may turn out to belong to the block before.
    blocks = _parse(lines[:-1])
    start = max((block.map[0] for block in blocks if block.level == 0 and block.map), default=0)
    return "\n".join(lines[:start]), "\n".join(lines[start:])


def _parse(lines: list[str]) -> list[Token]:
    hidden = _CODE_SPAN.sub(lambda span: re.sub(r"(?<!\\)\|", _PIPE, span[0]), "\n".join(lines))
    tokens = _PARSER.parse(hidden)
    for token in (each for block in tokens for each in (block, *(block.children or ()))):
        token.content, token.info = (x.replace(_PIPE, "|") for x in (token.content, token.info))
        token.attrs = {name: str(x).replace(_PIPE, "|") for name, x in token.attrs.items()}
    for token in tokens:  # Inline tokens stay flat, since emphasis can nest without limit.
        token.meta["inline"], token.children = token.children or [], None
    return tokens


def _characters(text: str) -> Counter[str]:
    return Counter(_MARKUP.sub("", text))


def _block(console: Console, node: Node, width: int) -> list[Line]:
    match node.type:
        case "paragraph":
            return _lines(console, _inline(node), width)
        case "heading":
            style = "bold underline" if node.tag in ("h1", "h2") else "bold"
            return _lines(console, _inline(node, style), width)
        case "fence" | "code_block":
            label = _lines(console, Text(node.info, "dim"), width) if node.info.strip() else []
            return label + _lines(console, _code(node), width)
        case "bullet_list" | "ordered_list":
            return [line for item in node.children for line in _block(console, item, width)]
        case "list_item":
            marker = f" {node.info}{node.markup} " if node.info else " • "
            return _nested(console, node, width, marker, " " * len(marker))
        case "blockquote":
            return _nested(console, node, width, "▌ ", "▌ ")
        case "table":
            return _lines(console, _table(node), width)
    return _lines(console, Text("─" * width, "dim"), width)


def _nested(console: Console, node: Node, width: int, first: str, later: str) -> list[Line]:
    """A list item's or a quotation's blocks, behind its `first` and `later` margins."""
    has_room = width - len(first) >= _NARROWEST
    blocks = [_block(console, child, width - len(first) * has_room) for child in node.children]
    is_tight = node.type == "list_item" and all(
        child.hidden for child in node.children if child.type == "paragraph"
    )
    lines = [line for block in blocks for line in block] if is_tight else _spaced(blocks)
    if not has_room:
        return _lines(console, Text(first, "cyan"), width) + lines
    margins = (Segment(later if n else first, Style(color="cyan")) for n in range(len(lines) + 1))
    return [[margin, *line] for margin, line in zip(margins, lines or [[]], strict=False)]


def _code(node: Node) -> Text:
    """With no margin or background, so that it can be copied."""
    code, language = node.content.rstrip(), [*node.info.split(), "text"][0]
    text = Syntax(code, language, theme="ansi_dark").highlight(code)
    text.rstrip()
    text.no_wrap, text.justify, text.overflow = False, "default", "fold"
    return text


def _table(node: Node) -> Table:
    header, *rows = (row.children for section in node.children for row in section.children)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for cell in header:
        justify = _ALIGNMENTS.get(cell.attrs.get("style"), "left")
        table.add_column(_inline(cell), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*map(_inline, row))
    return table


def _inline(node: Node, style: str = "") -> Text:
    text = Text(style=style, overflow="fold")
    opened: list[tuple[Token, int, bool]] = []  # With its position, and whether it is only text.
    tokens = node.children[0].meta["inline"]
    for before, token in pairwise([Token("text", "", 0), *tokens]):
        if token.nesting > 0:
            # Neither `2*3*4` nor `__init__` is emphasis.
            after_operand = before.type == "text" and _OPERAND.search(before.content)
            is_text = token.tag in ("em", "strong") and bool(token.markup == "__" or after_operand)
            text.append(token.markup * is_text)
            opened.append((token, len(text), is_text))
        elif token.nesting < 0:
            opening, start, is_text = opened.pop()
            if is_text:
                text.append(token.markup)
            else:
                text.stylize(_STYLES.get(token.tag, "underline"), start)
            if token.tag == "a" and token.markup != "autolink":
                text.append(f" ({' '.join(map(str, opening.attrs.values()))})", "blue")
        elif token.type in ("softbreak", "hardbreak"):
            text.append("\n")
        else:
            text.append(token.content, "bold cyan" if token.type == "code_inline" else None)
    return text


def _lines(console: Console, content: RenderableType, width: int) -> list[Line]:
    return console.render_lines(content, console.options.update(width=width), pad=False)


def _spaced(blocks: list[list[Line]]) -> list[Line]:
    gap: Line = []
    return [line for block in blocks if block for line in (gap, *block)][1:]
