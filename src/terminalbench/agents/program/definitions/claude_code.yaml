protocol: anthropic
install:
  npm: "@anthropic-ai/claude-code"
  version: "2.1.358"
  binaries: ["@anthropic-ai/claude-code-linux-*/claude"]
version_command: claude --version
env:
  # Without it, root may not skip the questions about permission.
  IS_SANDBOX: "1"
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
command: |
  export CLAUDE_CONFIG_DIR=$TBENCH_AGENT_HOME/claude CLAUDE_CODE_TMPDIR=$TBENCH_AGENT_HOME
  model=${TBENCH_MODEL#anthropic/}
  export ANTHROPIC_MODEL=$model CLAUDE_CODE_SUBAGENT_MODEL=$model
  export ANTHROPIC_DEFAULT_{OPUS,SONNET,HAIKU}_MODEL=$model
  exec claude --print --verbose --output-format stream-json --permission-mode bypassPermissions "$@"
