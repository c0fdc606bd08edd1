"""A model client in bash, for agents that run in the tests' image."""

ASK = r"""
# ask BODY [TOKEN [PATH]]: print the gateway's whole reply.
ask() {
    local place=${ANTHROPIC_BASE_URL#http://} LC_ALL=C
    exec 3<>"/dev/tcp/${place/://}"
    printf 'POST %s HTTP/1.0\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s' \
        "${3:-/v1/chat/completions}" "${2:-$OPENAI_API_KEY}" "${#1}" "$1" >&3
    cat <&3
}
HELLO='{"messages": [{"role": "user", "content": "Hello"}]}'
STREAMED='{"stream": true, "messages": [{"role": "user", "content": "Hello"}]}'
"""
