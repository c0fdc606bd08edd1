# launcher.pl: the first process of the shared sidecar. It starts jobs in the namespaces of the
# agents' containers, and carries their input and output over its own.
# sandbox/docker/launcher.py is the other end, and describes the frames. No module is at hand, so
# Linux's constants are written out.
#
# This container sees every process of the daemon's machine. So a job enters a sandbox's processes
# last, when it holds nothing of this container but the read-only folders of `detached`.
require __FILE__ =~ s{[^/]+$}{frames.pl}r;
my ($START, $OUTPUT, $ERRORS, $ENDED, $INPUT, $DRAIN, $TAKEN, $CLOSE) = 0 .. 7;
my ($PIECE, $PIECES_UNDER_WAY) = (1 << 18, 32);
my %NAMESPACES = (mnt => 0x20000, cgroup => 0x2000000, pid => 0x20000000);
my ($MS_RDONLY, $MS_REMOUNT, $MS_BIND, $MS_REC, $MS_SLAVE) = (1, 32, 4096, 1 << 14, 1 << 19);
my ($F_SETFL, $F_DUPFD_CLOEXEC, $F_SETPIPE_SZ, $O_NONBLOCK) = (4, 1030, 1031, 04000);
my ($MNT_DETACH, $WUNTRACED, $PR_CAPBSET_DROP, $CAPABILITY_VERSION) = (2, 2, 24, 0x20080522);
my ($EAGAIN, $EEXIST) = (11, 17);
my %CALLS;
@CALLS{qw(capset dup3 mount prctl setns setsid umount2 unshare)} =
    $ARGV[0] eq 'x86_64' ? (126, 292, 165, 157, 308, 112, 166, 272) : (91, 24, 40, 167, 268, 157, 39, 97);

my $CGROUPS = '/sys/fs/cgroup';
my $is_unified = -e "$CGROUPS/cgroup.controllers";
my @hierarchies = $is_unified ? $CGROUPS : map "$CGROUPS/$_", qw(memory cpuacct cpu pids);
my ($image, %jobs);

sub call {
    my ($name, @arguments) = @_;
    syscall($CALLS{$name}, @arguments) >= 0 or die "$name: $!\n";
}

sub opened {
    open my $handle, '<', $_[0] or die "$_[0]: $!\n";
    $handle;
}

sub put {
    my ($path, $text, $file) = @_;
    open($file, '>', $path) && defined syswrite $file, $text or die "$path: $!\n";
}

sub text_of { join '', readline opened @_ }
sub make_folder { mkdir $_[0] or $! == $EEXIST or die "$_[0]: $!\n" }
sub mount { call mount => $_[0], $_[1], 0, $_[2], 0 }

# A read-only view of a folder without the mounts in it, from which `..` leads nowhere.
sub detached {
    my $place = '/dev/shm';
    mount $_[0], $place, $MS_BIND;
    mount 0, $place, $MS_REMOUNT | $MS_BIND | $MS_RDONLY;
    my $view = opened $place;
    call umount2 => $place, $MNT_DETACH;
    $view;
}

# The sandboxes' groups lie within this container's own, so the daemon removes them with it.
sub take_control_groups {
    for (@hierarchies) {
        text_of("$_/cgroup.procs") =~ /^$$$/m or die "$_ is not this container's own group.\n";
        mount 0, $_, $MS_REMOUNT | $MS_BIND;
        make_folder "$_/own";
    }
    return if !$is_unified;
    put "$CGROUPS/own/cgroup.procs", 0;    # A group with processes can have no children.
    put "$CGROUPS/cgroup.subtree_control", '+cpu +memory +pids';
}

# enter PID CONTAINER KIND...: join those namespaces of that container's first process.
sub enter {
    my ($pid, $container, @kinds) = @_;
    my $process = opened "/proc/$pid";    # It cannot come to mean a later process with that id.
    my $at = '/proc/self/fd/' . fileno $process;
    index(text_of("$at/cgroup"), $container) >= 0 or die "The sandbox has ended.\n";
    my @namespaces = map opened("$at/ns/$_"), @kinds;
    # Checked last: see enter.sh.
    (readlink "$at/ns/user") eq readlink '/proc/self/ns/user'
        or die "The sandbox's first process has left its namespaces.\n";
    call setns => fileno $_, 0 for @namespaces;
}

# The file server and the tests share one group, which has the agent's limits.
sub join_group {
    # Moving one thread takes no global lock, which costs several milliseconds.
    put "$_/$_[0]/" . ($is_unified ? 'cgroup.procs' : 'tasks'), 0 for @hierarchies;
    call unshare => $NAMESPACES{cgroup};
}

# run KILL_IF_STOPPED DESCRIPTORS ARGV: only a child gets into the new namespace of processes.
sub run {
    my ($kill_if_stopped, $descriptors, @argv) = @_;
    my $child = fork // die "fork: $!\n";
    if (!$child) {
        call 'setsid';
        my %moved = map { $_ => fcntl $descriptors->{$_}, $F_DUPFD_CLOEXEC, 10 } keys %$descriptors;
        call dup3 => 0 + $moved{$_}, 0 + $_, 0 for keys %moved;
        exec { $argv[0] } @argv or die "$argv[0]: $!\n";
    }
    kill KILL => $child
        while waitpid($child, $kill_if_stopped && $WUNTRACED) > 0
        && (${^CHILD_ERROR_NATIVE} & 0xFF) == 0x7F;
    $? & 127 ? 128 + ($? & 127) : $? >> 8;
}

# Each gets the pid and the id of the agent's container, then its own words, and gives an exit code.
my %ROLES = (
    # [PATH TEXT]...: make its group. A bare name is a file of that, and a path one to mount in it.
    prepare => sub {
        my ($pid, $container, @files) = @_;
        my %mounted;
        make_folder "$_/$container" for @hierarchies;
        while (my ($name, $text) = splice @files, 0, 2) {
            $mounted{$name} = $text, next if $name =~ m{/};
            my $path = join '/', $CGROUPS, $is_unified ? () : $name =~ /^(\w+)/, $container, $name;
            put $path, $text if -e $path || $name !~ /sw/;    # Swap may be off.
        }
        enter $pid, $container, 'mnt';
        for my $path (keys %mounted) {
            put $path, $mounted{$path};
            chmod 0644, $path;
            mount $path, $path, $MS_BIND;
        }
        0;
    },
    # ARGV...: file_server.sh reads the group at descriptors 5 and 8, and the image at 7.
    file_server => sub {
        my ($pid, $container, @argv) = @_;
        call unshare => $NAMESPACES{mnt};
        my %views = (5 => detached("$hierarchies[0]/$container"), 7 => $image);
        $views{8} = detached "$hierarchies[1]/$container" if !$is_unified;
        join_group $container;
        enter $pid, $container, qw(ipc uts net pid mnt);
        run 1, \%views, @argv;
    },
    tests => sub {
        my ($pid, $container, @argv) = @_;
        join_group $container;
        enter $pid, $container, qw(ipc uts net pid mnt);
        call unshare => $NAMESPACES{mnt};
        mount 0, '/', $MS_REC | $MS_SLAVE;
        run 0, {}, @argv;
    },
    # CAPABILITIES ARGV...: it has the sandbox's network, that mask, and no sight of any process.
    network => sub {
        my ($pid, $container, $allowed, @argv) = @_;
        enter $pid, $container, 'net';
        call unshare => $NAMESPACES{mnt} | $NAMESPACES{pid};
        call umount2 => $_, $MNT_DETACH for '/proc', '/sys';
        $allowed >> $_ & 1 or syscall $CALLS{prctl}, $PR_CAPBSET_DROP, 0 + $_, 0, 0, 0 for 0 .. 63;
        call capset => pack('L i', $CAPABILITY_VERSION, 0), pack 'L6';    # An exec restores the mask.
        run 0, {}, @argv;
    },
);

sub report {
    my ($kind, $number, $data) = @_;
    my $frame = pack 'C N N/a', $kind, $number, $data;
    substr $frame, 0, syswrite(STDOUT, $frame) // exit, '' while length $frame;
}

sub start {
    my ($number, $role, $count, @words) = @_;
    my (@ours, @theirs);
    pipe($theirs[$INPUT], $ours[$INPUT]) && !grep(!pipe($ours[$_], $theirs[$_]), 1 .. $ENDED)
        and defined(my $child = fork)
        or return report($ERRORS, $number, "It cannot start: $!\n"), report $ENDED, $number;
    if (!$child) {
        %jobs = @ours = ();
        call dup3 => fileno $theirs[$_ || $INPUT], 0 + $_, 0 for 0 .. $ERRORS;
        $SIG{$_} = 'DEFAULT' for qw(CHLD PIPE);
        %ENV = (%ENV, splice @words, 0, 2 * $count);
        syswrite $theirs[$ENDED], $ROLES{$role}->(@words);
        kill KILL => $$;    # Quicker than to take the interpreter apart.
    }
    fcntl $_, $F_SETFL, $O_NONBLOCK for grep $_, @ours;
    $jobs{$number} = {pipes => \@ours, room => $PIECES_UNDER_WAY, unsent => ''};
}

sub take_frame {
    my ($kind, $number, $data) = @_;
    start $number, unpack '(N/a)*', $data if $kind == $START;
    my $job = $jobs{$number} or return;
    $job->{unsent} .= $data if $kind == $INPUT;
    $job->{is_last} = 1 if $kind == $INPUT && !length $data;
    $job->{is_draining} = 1 if $kind == $DRAIN;
    $job->{room} += $PIECES_UNDER_WAY / 2 if $kind == $TAKEN;
    delete $jobs{$number} if $kind == $CLOSE;
}

sub serve {
    my ($number, $job, $readable) = @_;
    my $pipes = $job->{pipes};
    if (length $job->{unsent}) {
        my $sent = syswrite $pipes->[$INPUT], $job->{unsent};
        substr $job->{unsent}, 0, $sent // ($! == $EAGAIN ? 0 : length $job->{unsent}), '';
    }
    if (!length $job->{unsent}) {
        undef $pipes->[$INPUT] if $job->{is_last};
        report $DRAIN, $number if delete $job->{is_draining};
    }
    # As with an exec, its streams end with it, though its children may hold them.
    my $has_ended = vec $readable, fileno $pipes->[$ENDED], 1;
    for my $kind (grep $pipes->[$_], $OUTPUT, $ERRORS) {
        next if !$has_ended && !vec $readable, fileno $pipes->[$kind], 1;
        my $size = sysread $pipes->[$kind], my $data, $PIECE;
        $job->{room}--, report $kind, $number, $data if $size;
        undef $pipes->[$kind] if defined $size && !$size;
    }
    return if !$has_ended;
    sysread $pipes->[$ENDED], my $code, $PIECE;
    report $ENDED, $number, $code;
    delete $jobs{$number};
}

$SIG{$_} = 'IGNORE' for qw(CHLD PIPE);
fcntl STDIN, $F_SETPIPE_SZ, 4 * $PIECE;
take_control_groups;
$image = detached '/';
report $START, $$;

while (1) {
    my ($readable, $writable) = ('', '');
    vec($readable, fileno STDIN, 1) = 1;
    for my $job (values %jobs) {
        my $pipes = $job->{pipes};
        my @read = @$pipes[$ENDED, $job->{room} > 0 ? ($OUTPUT, $ERRORS) : ()];
        vec($readable, fileno $_, 1) = 1 for grep $_, @read;
        vec($writable, fileno $pipes->[$INPUT], 1) = 1 if length $job->{unsent};
    }
    select($readable, $writable, undef, undef) > 0 or next;
    # In this order, as a new job may get a descriptor that was found readable for an ended one.
    serve $_, $jobs{$_}, $readable for keys %jobs;
    next if !vec $readable, fileno STDIN, 1;
    read_frames(4 * $PIECE, \&take_frame);
    serve $_, $jobs{$_}, '' for keys %jobs;
}
