# Read by the scripts that call the toolkit's programs. The image's own are never used.
# A name such as `l1b` stands for `lib`: see `alias` in protocol.py.
kit=${0%/*/*}
loader=("$kit/l1b/ld.so" --LIBRARY-PATH "$kit/l1b")
shell=("${loader[@]}" "$kit/b1n/b2h" -p)

tool() { "${loader[@]}" "$kit/b1n/$1" "${@:2}"; }
# become: the same in place of this shell, which in a pipeline saves a process.
become() { exec "${loader[@]}" "$kit/b1n/$1" "${@:2}"; }

# pack: archive exactly the paths on standard input, each ended by a null. It becomes tar.
pack() {
    become tar -cf - -b1 --numeric-owner --ignore-failed-read --no-recursion --null "$@" -T -
}

# attach: mount, without reading the image's tables or starting its helpers.
attach() {
    LIBMOUNT_UTAB=$kit/none LIBMOUNT_FSTAB=$kit/none \
        tool mount --internal-only --no-mtab --no-canonicalize --options-source disable "$@"
}

# find_listeners: set `listeners` to "TABLE ADDRESS INODE" for each socket that waits for
# connections or datagrams. An address is in hex, as /proc/net has it.
find_listeners() {
    local table address state flags inode
    listeners=()
    for table in /proc/net/{tcp,udp}{,6}; do
        while read -r _ address _ state _ _ _ _ _ inode _; do
            [[ $state == 0A || ($state == 07 && $table == */udp*) ]] &&
                listeners+=("${table##*/} $address $inode")
        done <"$table"
    done
    while read -r _ _ _ flags _ _ inode _; do
        [[ $flags == 00010000 ]] && listeners+=("unix 0:0 $inode")
    done </proc/net/unix
}
