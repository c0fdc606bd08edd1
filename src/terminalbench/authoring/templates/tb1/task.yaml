# yaml-language-server: $schema=./.task.schema.json
instruction: |-
  Add up the numbers in /app/numbers.txt, and write their sum to /app/sum.txt.
difficulty: easy
category: file-operations
parser_name: pytest
max_agent_timeout_sec: 300
max_test_timeout_sec: 60
