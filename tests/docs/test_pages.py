"""Every page's commands are typed in order, and must exit as the page says. test_new_user.py has those of make."""

import pytest
from docs.recipes import ADDED, MAKE, RECIPES, RUN_ELSEWHERE
from docs.terminal import Terminal
from docs.usage import steps_by_page

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.realtime] * recipe.is_realtime)
        for page, recipe in RECIPES.items()
        if not recipe.run_by
    ],
)
def test_its_commands_work(page, tmp_path):
    terminal = Terminal(tmp_path)
    with terminal.cleanup:
        RECIPES[page].prepare(terminal)
        for step in steps_by_page()[page]:
            text = getattr(step, "text", "")
            if text not in MAKE | RUN_ELSEWHERE:
                terminal.follow(step, ADDED.get(text, ""))
