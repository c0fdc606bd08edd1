# yaml-language-server: $schema=./.taskspec.schema.json
id: @ID@
title: Add up some numbers
goal: Add up the numbers in numbers.txt, and write their sum to sum.txt.
difficulty: trivial
timeoutSeconds: 60
acceptanceCommand: test "$(cat sum.txt)" = 42
repo:
  kind: inline
  files:
    numbers.txt: |
      17
      4
      21
