# Read by the scripts that call the toolkit's programs. The image's own are never used.
kit=${0%/scripts/*}
loader=("$kit/lib/ld.so" --library-path "$kit/lib")

tool() { "${loader[@]}" "$kit/bin/$1" "${@:2}"; }
become() { exec "${loader[@]}" "$kit/bin/$1" "${@:2}"; }

# pack: archive exactly the paths on standard input, each ended by a null.
pack() {
    tool tar -cf - -b1 --numeric-owner --ignore-failed-read --no-recursion --null "$@" -T -
}

# attach: mount, without reading the image's tables or starting its helpers.
attach() {
    LIBMOUNT_UTAB=$kit/none LIBMOUNT_FSTAB=$kit/none \
        tool mount --internal-only --no-mtab --no-canonicalize --options-source disable "$@"
}
