"""The `[chain]` section."""

from pydantic import Field

from mera.core.stored import Record


class ChainSettings(Record, frozen=True):
    enabled: bool = Field(False, description="Distil the team of episodes.environment into one model, in each run.")
    planners: tuple[str, ...] = Field(("planner", "plan"), description="Agents and nodes whose words are a `plan`.")
    reflectors: tuple[str, ...] = Field(("critic", "reflector", "reflect"), description="Likewise, a `reflection`.")
    checkers: tuple[str, ...] = Field(("checker", "verifier", "check"), description="Likewise, a `double_check`.")
    drop_wrong: bool = Field(True, description="Drop a trajectory unless its episode is known to have succeeded.")
    drop_redundant: bool = Field(True, description="Drop one in which an agent repeats a call and learns nothing.")
    min_hops: int = Field(5, ge=0, description="Drop one with fewer plans, tool calls, reflections and checks.")
    unreflective_share: float = Field(0.3, ge=0, le=1, description="Kept, of those with no reflection or check.")
    correction_copies: int = Field(2, ge=1, le=100, description="Of each one that corrects its own error.")
    sft_minutes: float = Field(10, gt=0, description="For SFT, which otherwise follows [train].")
    dapo_minutes: float = Field(0, ge=0, description="For DAPO, which otherwise follows [grpo]. 0 turns it off.")
    choice_count: int = Field(50, ge=1, le=10**5, description="Episodes that choose between SFT's and DAPO's adapter.")
