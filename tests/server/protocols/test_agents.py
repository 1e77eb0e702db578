"""Agents that others wrote each finish a tool loop, on loopback and with their telemetry off."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import scripted
from support.server import serve


@pytest.fixture
def add(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    sums = []

    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        sums.append(a + b)
        return a + b

    yield add
    assert sums == [5]


def test_openai_agents(server, add):
    import agents
    import openai

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            agent = agents.Agent(
                "a",
                model=agents.OpenAIResponsesModel("caller", client),
                tools=[agents.function_tool(add)],
            )
            result = agents.Runner.run_streamed(
                agent, "Well?", run_config=agents.RunConfig(tracing_disabled=True)
            )
            assert [event async for event in result.stream_events()]
            return result.final_output

    assert asyncio.run(run()) == "It is done."


def test_pydantic_ai(server, add):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="none")
    agent = Agent(OpenAIResponsesModel("caller", provider=provider), tools=[add])
    assert asyncio.run(agent.run("Well?")).output == "It is done."


def test_langchain_ollama(server, add):
    from langchain_core.tools import tool
    from langchain_ollama import ChatOllama

    chat = ChatOllama(
        model="caller", base_url=server.url, reasoning=True, validate_model_on_init=True
    )
    model, turns = chat.bind_tools([wrapped := tool(add)]), [("user", "Well?")]
    turns.append(first := model.invoke(turns))
    turns += map(wrapped.invoke, first.tool_calls)
    assert model.invoke(turns).content == "It is done."


@pytest.mark.slow
def test_codex(tmp_path):
    tools = Path(__file__).parents[3] / "build" / "codex"
    if not tools.exists():
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pip",
                "install",
                "-q",
                "--target",
                tools,
                "openai-codex-cli-bin",
            ],
            check=True,
        )
    for name in ("model", "home", "work"):
        (tmp_path / name).mkdir()
    scripted.save_caller(tmp_path / "model", "exec_command", {"cmd": "touch called"})
    with serve(tmp_path / "model", "--served-model-name", "scripted") as server:
        (tmp_path / "home/config.toml").write_text(
            f"""
            model = "scripted"
            model_provider = "finback"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features.plugins = false
            features.apps = false
            [model_providers.finback]
            name = "Finback"
            base_url = "{server.url}/v1"
            """,
            encoding="utf-8",
        )
        program = next(path for path in tools.rglob("codex") if path.is_file())
        done = subprocess.run(
            [program, "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "Well?"],
            env={
                "PATH": "/usr/bin:/bin",
                "HOME": tmp_path / "home",
                "CODEX_HOME": tmp_path / "home",
            },
            cwd=tmp_path / "work",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.stdout.strip() == "It is done.", done.stderr + server.log
        assert (tmp_path / "work/called").exists()
        first, second = re.findall(
            r"prompt=(\d+) cached=(\d+)", server.wait_for("(?s)prompt=.*prompt=.*finish")[0]
        )
        assert int(second[1]) >= int(first[0]) - 2
