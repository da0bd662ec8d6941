"""Reads the messages of `playhead chat`: from a terminal, where a paste is one, or a line each."""

import select
import sys
from collections.abc import Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

_LINE_ENDS = (Keys.ControlM, Keys.ControlJ)


def typed_messages() -> Iterator[str]:
    """Yields what is typed or pasted, until Ctrl-D. Ctrl-C discards the message being written."""
    output = create_output(always_prefer_tty=True)
    # Only menus need the cursor's position, and a terminal that does not tell it causes a wait.
    output.enable_cpr = False  # type: ignore[attr-defined]
    session: PromptSession[str] = PromptSession(
        "> ", multiline=True, prompt_continuation="  ", key_bindings=_key_bindings(), output=output
    )
    with suppress(EOFError):
        while True:
            try:
                print(file=sys.stderr)
                message = session.prompt()
            except KeyboardInterrupt:
                print("Ctrl-D or /exit leaves.", file=sys.stderr)
            else:
                yield message


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add(Keys.ControlM)
    @keys.add(Keys.ControlJ)
    def send_or_break(event: KeyPressEvent) -> None:
        """Most terminals mark a paste. In the others, more of it is waiting after each line."""
        waiting = event.key_processor.input_queue
        if event.data == "\r" and waiting and waiting[0].key == Keys.ControlJ:
            waiting.popleft()
        if waiting:
            is_paste = waiting[0].key in (*_LINE_ENDS, Keys.Tab) or waiting[0].data.isprintable()
        else:
            is_paste = bool(select.select([sys.stdin], [], [], 0)[0])
        if is_paste and event.current_buffer.text not in ("/clear", "/exit"):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add(Keys.Escape, Keys.ControlM)
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add(Keys.Tab)
    def indent(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return keys
