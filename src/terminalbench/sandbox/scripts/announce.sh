# announce.sh COMMAND...: print the process id that COMMAND will have, then become COMMAND.
echo $$
exec "$@"
