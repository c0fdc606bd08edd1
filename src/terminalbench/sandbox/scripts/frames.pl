# Read by launcher.pl and tunnel.pl, whose input is a stream of frames. A frame is its kind, a
# number, a size and that much data.
my ($HEADER, $input) = (9, '');

# read_frames SIZE TAKE: read up to SIZE bytes, and call TAKE with each frame that is now whole.
# The program ends when its input does.
sub read_frames {
    my ($most, $take) = @_;
    sysread STDIN, $input, $most, length $input or exit;
    while (length $input >= $HEADER) {
        my ($kind, $number, $size) = unpack 'C N N', $input;
        last if length $input < $HEADER + $size;
        substr $input, 0, $HEADER, '';
        my $data = substr $input, 0, $size, '';
        $take->($kind, $number, $data);
    }
}

1;
