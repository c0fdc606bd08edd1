# seal.sh ALLOWED SCRIPT [UID GID GROUPS]: give up the warden's capabilities, and become SCRIPT.
# With a user, first mount a private /tests and /logs/verifier, then become that user and keep only
# the seal and the capabilities in the mask ALLOWED.
#
# The agent may have replaced any file outside the kit and /proc, /dev/null and /dev/fd included.
# So nothing here may open one, look up a name or start a mount helper.
. "${0%/*}/tools.sh"
exec 6<&-
allowed=$1 script=$2 uid=${3:-0} gid=${4:-0} groups=$5
ptrace=19 admin=21 seal=35 # CAP_WAKE_ALARM: see confinement.py.

private() {
    [[ ! -L $1 && ! -L ${1%/*} ]] || { echo "$1 is a link in this image." >&2 && return 1; }
    LIBMOUNT_UTAB=$kit/none LIBMOUNT_FSTAB=$kit/none \
        tool mount --internal-only --no-mtab --no-canonicalize --options-source disable \
        -t tmpfs -o "nodev,mode=$2,uid=$uid,gid=$gid" --source tmpfs --target "$1"
}

if [[ $3 ]]; then
    exec 5<&-
    private /tests 755 && private /logs/verifier 777 || exit
else
    ((allowed = ~(1 << ptrace | 1 << admin)))
fi
held=0
while read -r name value; do
    [[ $name == CapBnd: ]] && held=$((0x$value))
done </proc/$$/status
((held >> seal & 1)) || { echo "The daemon did not grant CAP_WAKE_ALARM." >&2 && exit 1; }
steps=() kept=$seal
for ((bit = 0; bit < 63; bit++)); do
    if ((bit == seal || !(held >> bit & 1))); then
        continue
    elif ((allowed >> bit & 1)); then
        kept+=,$bit
    else
        steps+=("--drop=$bit")
    fi
done
[[ $groups ]] && steps+=("--groups=$groups" "--gid=$gid")
if ((uid)); then
    # Root regains its bounding set at each exec. Any other user keeps only the ambient set.
    steps+=(--keep=1 "--uid=$uid" "--caps=$seal=eip" "--addamb=$seal")
else
    steps+=("--caps=$kept=ep")
fi
become capsh "${steps[@]}" "--shell=${loader[0]}" -- "${loader[@]:1}" \
    "$kit/bin/bash" -p "$kit/scripts/$script.sh"
