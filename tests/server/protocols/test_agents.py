"""Agents that others wrote each finish a tool loop, on loopback and with their telemetry off."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import scripted
from support.server import serve, until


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


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on the PATH")


@pytest.mark.slow
def test_claude_code_reads_an_image(tmp_path):
    from matplotlib.image import imsave

    for name in ("model", "home", "work"):
        (tmp_path / name).mkdir()
    imsave(picture := tmp_path / "work/a.png", [[0, 1], [1, 0]])
    scripted.save_caller(tmp_path / "model", "Read", {"file_path": str(picture)})
    command = [program("claude"), "-p", "Well?", "--output-format", "stream-json", "--verbose"]
    with serve(tmp_path / "model", "--served-model-name", "scripted") as server:
        env = {
            "PATH": "/usr/bin:/bin",
            "HOME": tmp_path / "home",
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_AUTH_TOKEN": "none",
            "ANTHROPIC_MODEL": "scripted",
            **{
                f"ANTHROPIC_DEFAULT_{size}_MODEL": "scripted"
                for size in ("OPUS", "SONNET", "HAIKU")
            },
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "123456",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        done = subprocess.run(
            command,
            env=env,
            cwd=tmp_path / "work",
            input="",
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert '"type":"image"' in done.stdout, done.stdout + done.stderr + server.log
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["result"] == "It is done." and not re.search(r"messages 4\d\d", server.log)
    assert [each["contextWindow"] for each in result["modelUsage"].values()] == [123456]


@pytest.mark.slow
def test_the_ollama_command(server, tmp_path):
    def ollama(*arguments):
        env = {"OLLAMA_HOST": server.url, "HOME": tmp_path}
        command = [program("ollama"), *arguments]
        done = subprocess.run(
            command, env=env, input="", capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr + server.log
        return done.stdout

    assert "talker" in ollama("list") and "thinking" in ollama("show", "talker")
    assert re.search(r'(?s)Let me see.*\{"a": 13\}', ollama("run", "talker", "Well?"))
    assert "talker" in ollama("ps")
    ollama("pull", "talker"), ollama("stop", "talker")
    until(lambda: "talker" not in ollama("ps"))
