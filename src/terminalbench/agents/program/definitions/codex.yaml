protocol: openai-responses
install:
  npm: "@openai/codex"
  version: "0.177.3"
  binaries: ["@openai/codex-linux-*/vendor/*/bin/codex"]
version_command: codex --version
# Codex reads the address from its settings alone. Its own sandbox is off, since it is inside ours.
# It keeps remote compaction and its web search for a provider that is named OpenAI.
# The gateway notices a silent server and counts every cost, so Codex's timer and images are off.
command: |
  export CODEX_HOME=$TBENCH_AGENT_HOME/codex
  [ -d "$CODEX_HOME" ] || mkdir "$CODEX_HOME"
  name=gateway settings=()
  if [ "$TBENCH_MODEL_MAKER" = openai ]; then
    name=OpenAI
  elif [ "$TBENCH_MODEL_CONTEXT" ]; then
    settings+=(-c "model_context_window=$TBENCH_MODEL_CONTEXT")
  fi
  [ "$name$TBENCH_ONLINE" = OpenAI1 ] || settings+=(-c web_search=disabled)
  exec codex exec --json --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox \
    --model "${TBENCH_MODEL#openai/}" -c model_provider=gateway \
    -c "model_providers.gateway={name='$name', base_url='$OPENAI_BASE_URL', env_key='OPENAI_API_KEY', wire_api='responses', stream_idle_timeout_ms=86400000}" \
    -c features.api_key_model_discovery=false -c features.image_generation=false \
    -c analytics.enabled=false -c check_for_update_on_startup=false "${settings[@]}" "$@" -
