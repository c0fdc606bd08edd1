# tunnel.pl: listen on the loopback, and carry every connection over standard input and output.
# sandbox/relayed/tunnel.py is the other end, and describes the frames. No module is at hand, so
# Linux's constants are written out.
my ($LISTENING, $OPENED, $DATA, $TAKEN, $BROKEN) = 0 .. 4;
my ($AF_INET, $SOCK_STREAM, $IPPROTO_TCP, $TCP_NODELAY, $SHUT_WR) = (2, 1, 6, 1, 1);
my ($MSG_DONTWAIT, $MSG_NOSIGNAL, $EAGAIN) = (0x40, 0x4000, 11);
my ($HEADER, $PIECE, $MAX_CONNECTIONS) = (9, 1 << 18, 128);
my ($input, $count, %connections) = ('', 0);

sub report {
    my ($kind, $number, $data) = @_;
    print pack 'C N N/a', $kind, $number, $data;
}

sub abort {
    delete $connections{$_[0]};
    report $BROKEN, $_[0];
}

sub take_frames {
    sysread STDIN, $input, $PIECE, length $input or exit;
    while (length $input >= $HEADER) {
        my ($kind, $number, $size) = unpack 'C N N', $input;
        last if length $input < $HEADER + $size;
        my $data = substr substr($input, 0, $HEADER + $size, ''), $HEADER;
        my $connection = $connections{$number} or next;
        if    ($kind == $BROKEN) { delete $connections{$number} }
        elsif ($kind == $TAKEN)  { $connection->{may_read} = 1 }
        elsif ($size)            { $connection->{unsent} = $data }
        else                     { shutdown $connection->{socket}, $SHUT_WR; $connection->{ends}++ }
    }
}

sub serve {
    my ($number, $connection, $readable) = @_;
    my $socket = $connection->{socket};
    if (length $connection->{unsent}) {
        my $sent = send $socket, $connection->{unsent}, $MSG_DONTWAIT | $MSG_NOSIGNAL;
        return abort $number if !defined $sent && $! != $EAGAIN;
        substr $connection->{unsent}, 0, $sent, '';
        report $TAKEN, $number if !length $connection->{unsent};
    }
    if (vec $readable, fileno $socket, 1) {
        my $size = sysread $socket, my $data, $PIECE;
        return abort $number if !defined $size;
        $connection->{may_read} = 0;
        $connection->{ends}++ if !$size;
        report $DATA, $number, $data;
    }
    delete $connections{$number} if $connection->{ends} == 2;
}

$| = 1;
socket my $server, $AF_INET, $SOCK_STREAM, 0 or die "socket: $!\n";
bind $server, pack 'S n C4 x8', $AF_INET, 0, 127, 0, 0, 1 or die "bind: $!\n";
listen $server, 1024 or die "listen: $!\n";
report $LISTENING, unpack 'x2 n', getsockname $server;

while (1) {
    my ($readable, $writable) = ('', '');
    vec($readable, fileno STDIN, 1) = 1;
    vec($readable, fileno $server, 1) = keys %connections < $MAX_CONNECTIONS;
    for (values %connections) {
        vec($readable, fileno $_->{socket}, 1) = $_->{may_read};
        vec($writable, fileno $_->{socket}, 1) = length $_->{unsent} > 0;
    }
    select($readable, $writable, undef, undef) > 0 or next;
    take_frames if vec $readable, fileno STDIN, 1;
    serve $_, $connections{$_}, $readable for keys %connections;
    if (vec($readable, fileno $server, 1) && accept my $socket, $server) {
        setsockopt $socket, $IPPROTO_TCP, $TCP_NODELAY, 1;
        $connections{++$count} = {socket => $socket, may_read => 1};
        report $OPENED, $count;
    }
}
