"""What pytest's command line has set, for `explore` to find."""

import attrs


@attrs.define
class Settings:
    seed: int | None = None
    runs: int | None = None


settings = Settings()
