# evaluate.sh: run standard input as a script, which itself gets no input.
IFS= read -rd '' script
set +p
eval "unset script; $script" </dev/null
