# tunnel.pl: listen on the loopback, and carry every connection over standard input and output.
# tunnel.pl PORT STEP...: as a router, first send the netlink messages of each step, which is
#   PROTOCOL,IS_OPTIONAL,HEX..., and then carry the packet queue and the connections to PORT.
# sandbox/remote/tunnel.py is the other end, and describes the frames. No module is at hand, so
# Linux's constants are written out.
require __FILE__ =~ s{[^/]+$}{frames.pl}r;
my ($LISTENING, $OPENED, $DATA, $TAKEN, $BROKEN, $NETLINK, $PACKET) = 0 .. 6;
my ($AF_INET, $AF_INET6, $AF_NETLINK, $SOCK_STREAM, $SOCK_RAW) = (2, 10, 16, 1, 3);
my ($IPPROTO_TCP, $IPPROTO_IPV6, $IPPROTO_RAW, $NETLINK_NETFILTER) = (6, 41, 255, 12);
my ($TCP_NODELAY, $IPV6_V6ONLY, $SO_ORIGINAL_DST, $SHUT_WR) = (1, 26, 80, 1);
my ($SOL_SOCKET, $SO_RCVBUF, $SO_LINGER, $F_SETPIPE_SZ) = (1, 8, 13, 1031);
my ($MSG_DONTWAIT, $MSG_NOSIGNAL, $EAGAIN) = (0x40, 0x4000, 11);
my ($PIECE, $PIECES_UNDER_WAY, $MAX_CONNECTIONS) = (1 << 18, 8, 900);
my ($port, @steps) = @ARGV;
my ($count, %connections, %netlink, $injector) = 0;

sub report {
    my ($kind, $number, $data) = @_;
    print pack 'C N N/a', $kind, $number, $data;
}

sub abort {
    delete $connections{$_[0]};
    report $BROKEN, $_[0];
}

sub take_step {
    my ($protocol, $is_optional, @alternatives) = split ',', shift;
    $netlink{$protocol} or socket $netlink{$protocol}, $AF_NETLINK, $SOCK_RAW, $protocol
        or die "netlink: $!\n";
    my ($channel, $error, $reply) = $netlink{$protocol};
    for (@alternatives) {
        send($channel, pack('H*', $_), 0) && defined recv $channel, $reply, 1 << 16, 0
            or die "netlink: $!\n";
        $error = -unpack 'x16 l', $reply or return;
        1 while defined recv $channel, $reply, 1 << 16, $MSG_DONTWAIT;
    }
    $! = $error;
    die "The kernel cannot filter the network: $!\n" if !$is_optional;
}

sub original_destination {
    my $found = getsockopt $_[0], 0, $SO_ORIGINAL_DST;
    return substr $found, 2, 6 if $found;
    $found = getsockopt $_[0], $IPPROTO_IPV6, $SO_ORIGINAL_DST;
    $found && pack 'a2 a16', unpack 'x2 a2 x4 a16', $found;
}

sub take_frame {
    my ($kind, $number, $data) = @_;
    my $connection = $connections{$number};
    if ($kind == $NETLINK) {
        send $netlink{$number}, $data, 0;
    } elsif ($kind == $PACKET) {
        send $injector, $data, 0, pack 'S x2 a4 x8', $AF_INET, substr $data, 16, 4;
    } elsif ($connection && $kind == $TAKEN) {
        $connection->{room}++;
    } elsif ($connection) {
        push @{$connection->{unsent}}, $kind == $BROKEN ? undef : $data;
    }
}

sub serve {
    my ($number, $connection, $readable) = @_;
    my ($socket, $unsent) = @$connection{qw(socket unsent)};
    while (@$unsent) {
        if (!defined $unsent->[0]) {
            setsockopt $socket, $SOL_SOCKET, $SO_LINGER, pack 'i i', 1, 0;    # Closing resets it.
            return delete $connections{$number};
        } elsif (length $unsent->[0]) {
            my $sent = send $socket, $unsent->[0], $MSG_DONTWAIT | $MSG_NOSIGNAL;
            return abort $number if !defined $sent && $! != $EAGAIN;
            substr $unsent->[0], 0, $sent, '';
            last if length $unsent->[0];
            report $TAKEN, $number;
        } else {
            shutdown $socket, $SHUT_WR;
            $connection->{ends}++;
        }
        shift @$unsent;
    }
    if (vec $readable, fileno $socket, 1) {
        my $size = sysread $socket, my $data, $PIECE;
        return abort $number if !defined $size;
        $connection->{room}--;
        $connection->{ends}++, $connection->{is_read} = 1 if !$size;
        report $DATA, $number, $data;
    }
    delete $connections{$number} if $connection->{ends} == 2;
}

$| = 1;
fcntl STDIN, $F_SETPIPE_SZ, 4 * $PIECE;
take_step $_ for @steps;
my ($server, $queue) = (undef, $netlink{$NETLINK_NETFILTER});
if ($queue && socket $server, $AF_INET6, $SOCK_STREAM, 0) {
    setsockopt $server, $IPPROTO_IPV6, $IPV6_V6ONLY, 0;
    bind $server, pack 'S n x24', $AF_INET6, $port or die "bind: $!\n";
} else {
    socket $server, $AF_INET, $SOCK_STREAM, 0 or die "socket: $!\n";
    bind $server, pack 'S n C4 x8', $AF_INET, $port, $queue ? (0) x 4 : (127, 0, 0, 1)
        or die "bind: $!\n";
}
if ($queue) {
    setsockopt $queue, $SOL_SOCKET, $SO_RCVBUF, 1 << 22;
    socket $injector, $AF_INET, $SOCK_RAW, $IPPROTO_RAW or die "raw socket: $!\n";
}
listen $server, 1024 or die "listen: $!\n";
report $LISTENING, unpack 'x2 n', getsockname $server;

while (1) {
    my ($readable, $writable) = ('', '');
    vec($readable, fileno STDIN, 1) = 1;
    vec($readable, fileno $queue, 1) = 1 if $queue;
    vec($readable, fileno $server, 1) = keys %connections < $MAX_CONNECTIONS;
    for (values %connections) {
        vec($readable, fileno $_->{socket}, 1) = $_->{room} && !$_->{is_read};
        vec($writable, fileno $_->{socket}, 1) = @{$_->{unsent}} > 0;
    }
    select($readable, $writable, undef, undef) > 0 or next;
    read_frames(4 * $PIECE, \&take_frame) if vec $readable, fileno STDIN, 1;
    serve $_, $connections{$_}, $readable for keys %connections;
    if ($queue && vec($readable, fileno $queue, 1) && defined recv $queue, my $datagram, 1 << 17, 0) {
        report $NETLINK, 0, $datagram;
    }
    if (vec($readable, fileno $server, 1) && accept my $socket, $server) {
        my $destination = $queue ? original_destination $socket : '';
        next if $queue && !$destination;
        setsockopt $socket, $IPPROTO_TCP, $TCP_NODELAY, 1;
        $connections{++$count} = {socket => $socket, room => $PIECES_UNDER_WAY, unsent => []};
        report $OPENED, $count, $destination;
    }
}
