protocol: openai-responses
install:
  npm: "@openai/codex"
  version: "0.177.3"
  binaries: ["@openai/codex-linux-*/vendor/*/bin/codex"]
version_command: codex --version
# Codex reads the address from its settings alone. Its own sandbox is off, since it is inside ours.
command: |
  export CODEX_HOME=$TBENCH_AGENT_HOME/codex
  [ -d "$CODEX_HOME" ] || mkdir "$CODEX_HOME"
  exec codex exec --json --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox \
    --model "${TBENCH_MODEL#openai/}" -c model_provider=gateway \
    -c "model_providers.gateway={name='gateway', base_url='$OPENAI_BASE_URL', env_key='OPENAI_API_KEY', wire_api='responses'}" \
    -c analytics.enabled=false -c check_for_update_on_startup=false "$@" -
