# file_server.sh: serve requests for a container's files and processes, with no exec for each.
# A request is a count and that many words, each ended by a null: a function below and its
# arguments. An archive may follow. A reply is its output, TBENCH_DELIMITER and its exit code.
. "${0%/*}/tools.sh"

# folder PATH OWNER: make what is missing of it, following links and replacing what is in the way.
folder() {
    [[ -d ${1:-/} ]] && return
    folder "${1%/*}" "$2" || return
    if [[ -e $1 || -L $1 ]]; then tool rm -f -- "$1" || return; fi
    tool mkdir -m 755 -- "$1" && { [[ $2 == +0:+0 ]] || tool chown -h "$2" -- "$1"; }
}

# open PATH...: make folders that every user can write.
open() {
    local path
    for path; do [[ -d $path ]] || folder "$path" +0:+0 2>&1 || return; done
    tool chmod a+rwx -- "$@" 2>&1
}

# unpack SIZE OPTION...: it reads SIZE bytes whatever happens, or the next request would be lost.
unpack() {
    (($1)) || return 0
    become head -c "$1" | {
        tool tar -xpf - --numeric-owner --same-owner "${@:2}"
        status=$?
        tool cat >&4
        exit $status
    }
}

# upload FOLDER OWNER SIZE SIZE: an archive of folders follows, and then one of all else.
upload() {
    local failed=0
    folder "$1" "$2" || failed=1
    unpack "$3" -C "$1" --no-overwrite-dir || failed=1
    unpack "$4" -C "$1" --recursive-unlink || failed=1
    return $failed
} 2>&1

# download PATH LIMIT SIZE [FILE_ONLY]: at most SIZE bytes of an archive. Of a folder, files over
# LIMIT are left out, and a line after the archive says so. Most are empty, which is quicker said.
download() {
    if [[ -d $1 && ! $4 && $(become find "$1/" -maxdepth 0 -empty) ]]; then
        echo empty
    elif [[ -d $1 && ! $4 ]]; then
        (
            cd -- "$1" || exit
            become find . ! \( -type f -size "+$2c" \) ! -type s -print0 | pack --hard-dereference
            [[ $(become find . \( -type f -size "+$2c" -o -type s \) -print -quit) ]] && echo left out
        ) | become head -c "$3"
    elif [[ -f $1 ]]; then
        printf '%s\0' "$1" | pack --dereference | become head -c "$3"
    fi
}

now() { echo "$EPOCHREALTIME"; }

# list_paths SINCE SIZE SKIPPED...: at most SIZE bytes that give each path, after its type and
# whether it changed since that time. Without a time, the first line is the time now.
list_paths() {
    local path skipped=() changed=(-false)
    for path in "${@:3}"; do skipped+=(-path "$path" -prune -o); done
    if [[ $1 ]]; then changed=(-newerct "@$1"); else now; fi
    become find / /dev/shm -mindepth 1 "${skipped[@]}" \
        "${changed[@]}" -printf '%y!%p\0' -o -printf '%y=%p\0' | become head -c "$2"
}

# read_mounts SKIPPED...: set `kind` to the root's file system, and `mounts` to the other mounts.
read_mounts() {
    local path line
    mounts=()
    while read -r _ _ _ _ path line; do
        printf -v path %b "${path//\\/\\0}"
        [[ $path == / ]] && kind=${line#* - } && continue
        for line; do [[ $path/ == "$line"/* ]] && continue 2; done
        mounts+=("$path")
    done </proc/$$/mountinfo
}

# list_overlay CREATED SINCE SIZE SKIPPED...: as list_paths, but quickly, and only on an overlay.
# A change there copies each folder above it, so a folder from before CREATED holds none: it gets
# a ~, and is not entered.
list_overlay() {
    local path kind mounts skipped=() listed
    for path in "${@:4}"; do skipped+=(-path "$path" -prune -o); done
    read_mounts "${@:4}"
    [[ $kind == overlay\ * ]] || return 1
    listed=(-newerct "@$2" -printf '%y!%p\0' -o -printf '%y=%p\0')
    {
        tool find / -xdev -mindepth 1 "${skipped[@]}" \
            -type d ! -newerct "@$1" -printf '%y~%p\0' -prune -o "${listed[@]}"
        become find /dev/shm "${mounts[@]}" -xdev "${skipped[@]}" ! -path /dev/shm \( "${listed[@]}" \)
    } | become head -c "$3"
}

# stored CREATED SINCE FORMAT SKIPPED...: a line in FORMAT for each file on disk that has changed
# since that time, and for each deleted one that is still open.
stored() {
    local kind mounts passed=(-false) link inode blocks
    local -A seen
    read_mounts "${@:4}"
    [[ $kind == overlay\ * ]] && passed=(-mindepth 1 -type d ! -newerct "@$1" -prune)
    tool find / -xdev "${passed[@]}" -o -newerct "@$2" -printf "$3"
    ((${#mounts[@]})) && tool find "${mounts[@]}" -xdev ! -fstype tmpfs -newerct "@$2" -printf "$3"
    tool find /proc/[0-9]*/fd -lname '/* (deleted)' ! -lname '/memfd:*' ! -lname '/dev/*' |
        while read -r link; do tool stat -Lc '%d:%i %b' -- "$link"; done |
        while read -r inode blocks; do
            [[ ${seen[$inode]} ]] || echo "$blocks 1 f"
            seen[$inode]=1
        done
}

disk() { tool stat -fc '%a %b %d %S' /; }

# stamps READ PATH...: the mode, access time and change time of each. With READ, each is read first.
stamps() {
    # Mode 04000 does not wait, should a file have become a FIFO.
    [[ $1 ]] && tool perl -f -e \
        'for (@ARGV) { -l $_ ? readlink : -f _ && sysopen(F, $_, 04000) && sysread(F, $x, 1) }' \
        -- "${@:2}"
    tool stat --printf '%f %.9X %.9Z %n\0' -- "${@:2}"
}

# load LENGTH: the path and the start of each file that tells of the use of CPUs.
load() {
    local path text
    for path in /proc/stat /proc/[0-9]*/task/*/{stat,schedstat} \
        {/sys/fs/cgroup,/proc/$$/fd/5}/{cpu.stat,cpuacct/cpuacct.usage} /proc/$$/fd/8/cpuacct.usage; do
        [[ $path == /proc/$$/task/* ]] && continue
        text=
        read -rd '' -n "$1" text <"$path"
        printf '%s\0%s\0' "$path" "$text"
    done
}

# archive SIZE LIMIT: SIZE bytes of paths follow. At most LIMIT bytes of their archive.
archive() {
    become head -c "$1" | {
        (pack -C / --format=posix --pax-option=delete=atime,delete=ctime --atime-preserve=system \
            --xattrs --xattrs-include='*' --xattrs-exclude=security.selinux)
        status=$?
        tool cat >&4
        exit $status
    } | become head -c "$2"
    return "${PIPESTATUS[1]}"
}

# read_command_line FOLDER LENGTH: set `line` to the start of that process's command line.
read_command_line() {
    local word
    line=
    while ((${#line} < $2)) && { IFS= read -rd '' -n "$2" word || [[ $word ]]; }; do
        line+="$word " word=
    done <"$1/cmdline"
}

# processes LENGTH: the start of each command line, ended by a null. It does what
# native/process_list.py does, which gives the reasons.
processes() {
    local path first line stat fields look again=1 waits= last=49
    local -A listed
    for ((look = 0; again && look <= last; look++)); do
        [[ $waits ]] && read -rt 0.005 <> <(:) # Never readable: a pause that needs no program.
        again=0 waits=
        for path in /proc/[0-9]*; do
            [[ ${listed[$path]} ]] && continue
            read_command_line "$path" "$1"
            first=$line stat=
            # bash reads a word at a time, so an exec in between gives parts of two lines.
            read_command_line "$path" "$1"
            [[ $line == "$first" ]] || ((look == last)) || line=
            if [[ ! ${line// /} ]]; then
                again=1
                read -rd '' stat <"$path/stat"
                fields=(${stat##*) }) stat=${stat#*(}
                if [[ $stat ]] && ((!(fields[6] & 0x200000))); then
                    if [[ ${fields[0]} == [ZX] ]] || ((fields[6] & 4)); then
                        ((fields[17] > 1)) && line=[${stat%) *}]
                    elif [[ $line ]] || ((look == last)); then
                        line=[${stat%) *}]
                    else
                        waits=1
                        continue
                    fi
                fi
            fi
            listed[$path]=1
            printf '%s\0' "${line:0:$1}"
        done
    done
}

stop() { "${shell[@]}" "$kit/s5s/s2p" session "$1"; }

# oom_kills: count them in the sandbox, and in the privileged sidecar, whose control group
# enter.sh or launcher.pl opened.
oom_kills() {
    local file name count
    for file in {/sys/fs/cgroup,/proc/$$/fd/5}/{memory.events,{memory/,}memory.oom_control}; do
        while read -r name count; do [[ $name == oom_kill ]] && echo "$count"; done <"$file"
    done
}

# The agent may have stopped all that it could, and with that our relays and its terminal.
for path in /proc/[0-9]*; do
    read -r _ name state _ <"$path/stat" && [[ $name$state == @(\(ld.so\)T|\(tmux:server\)) ]] &&
        kill -CONT "${path#/proc/}"
done 2>&-

exec 4>&2 # Nobody reads it. Unlike /dev/null, the agent cannot replace it.
printf '%s%d\n' "$TBENCH_DELIMITER" $$
while IFS= read -rd '' count && mapfile -td '' -n "$count" request; do
    "${request[@]}"
    printf '%s%d\n' "$TBENCH_DELIMITER" $?
done
