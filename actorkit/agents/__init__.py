"""LLM agents and teams, as supervised actors."""

from .agent import Agent
from .attachments import Attachment
from .budget import Budget
from .checks.evaluation import CaseResult, Evaluation, evaluate
from .checks.judgement import Grade, Judgement, judge
from .checks.search import Candidate, beam_search, best_of
from .checks.verification import Claim, Verification, verify
from .context import ContextPolicy
from .conversation import Notes
from .deps import current_deps
from .errors import ContextOverflow, ModelError, NoAnswer, Refusal, UnsupportedAttachment
from .live.client import decide, follow, steer
from .live.updates import Approval, ToolProgress, ToolStarted, Transcript, WorkerUpdate
from .messages import Delta, Message, Reply, Request, Thinking, ToolCall, ToolSpec
from .middleware import Middleware
from .models.model import Model
from .models.protocols import AnthropicModel, OpenAIModel
from .models.provider import ProviderModel
from .models.scripted import ScriptedModel
from .models.steps import model_step
from .result import Result
from .teams.chain import chain
from .teams.team import Handoff, Team
from .teams.worker import Worker
from .tooling.call_schema import CallSchema
from .tooling.mcp import MCPServer, start_mcp_server
from .tooling.notebook import Notebook
from .tooling.offer import Offer
from .tooling.workspace import Workspace
from .usage import Price, Usage

__all__ = [
    "Agent",
    "AnthropicModel",
    "Approval",
    "Attachment",
    "Budget",
    "CallSchema",
    "Candidate",
    "CaseResult",
    "Claim",
    "ContextOverflow",
    "ContextPolicy",
    "Delta",
    "Evaluation",
    "Grade",
    "Handoff",
    "Judgement",
    "MCPServer",
    "Message",
    "Middleware",
    "Model",
    "ModelError",
    "NoAnswer",
    "Notebook",
    "Notes",
    "Offer",
    "OpenAIModel",
    "Price",
    "ProviderModel",
    "Refusal",
    "Reply",
    "Request",
    "Result",
    "ScriptedModel",
    "Team",
    "Thinking",
    "ToolCall",
    "ToolProgress",
    "ToolSpec",
    "ToolStarted",
    "Transcript",
    "UnsupportedAttachment",
    "Usage",
    "Verification",
    "Worker",
    "WorkerUpdate",
    "Workspace",
    "beam_search",
    "best_of",
    "chain",
    "current_deps",
    "decide",
    "evaluate",
    "follow",
    "judge",
    "model_step",
    "start_mcp_server",
    "steer",
    "verify",
]

# For the other folders of actorkit. These names are not public.
from .base_agent import BaseAgent as BaseAgent
from .context import Context as Context
from .errors import ToolError as ToolError
from .messages import BriefRequest as BriefRequest, shortened as shortened, start_of as start_of
from .run_state import AgentRun as AgentRun, PendingCall as PendingCall
from .tooling.actions import (
    Action as Action,
    ChangingToolset as ChangingToolset,
    RunHook as RunHook,
    Toolset as Toolset,
    builtin_action as builtin_action,
)
from .tooling.rendering import rendered as rendered
from .tooling.schemas import parse_object as parse_object
