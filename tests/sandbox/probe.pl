# Prints what a task can see of its machine: a name, a tab and a value on each line.
# The tests' image has no modules, so this uses only what is built into Perl.
$| = 1;
sub fact { my ($name, $value) = @_; $value =~ s/\s+/ /g; $value =~ s/ $//; print "$name\t$value\n" }
sub lines { open(my $file, '<', $_[0]) or return "unreadable: $!"; <$file> }
sub outcome { $_[0] ? 'works' : "$!" }
sub names { opendir(my $folder, $_[0]) or return (); sort grep { !/^\.\.?$/ } readdir $folder }

sub entry {
    my ($path) = @_;
    my ($mode, $uid, $gid, $device) = (lstat $path)[2, 4, 5, 6] or return fact("file $path", 'none');
    fact("file $path", sprintf('%o %d:%d %s', $mode, $uid, $gid, readlink($path) // ($device || '')));
}

fact("variable $_", $ENV{$_}) for keys %ENV;
fact('umask', umask);
fact('folder', readlink '/proc/self/cwd');
fact('priority', getpriority(0, 0));
fact('descriptors', join ' ', names('/proc/self/fd'));
fact("descriptor $_", readlink("/proc/self/fd/$_") =~ s/:.*//r) for 0 .. 2;
fact('terminal', outcome(open(my $tty, '<', '/dev/tty')));
for (lines('/proc/self/status')) {
    fact("status $1", $2) if /^(Uid|Gid|Groups|Cap\w+|NoNewPrivs|Seccomp|Cpus_allowed):\s*(.*)/;
}
/^Max (.*?)  +(\S+ +\S+)/ and fact("limit $1", $2) for lines('/proc/self/limits');
fact("process $_", join '', lines("/proc/self/$_")) for qw(oom_score_adj personality);
fact('control groups', (grep { !m{:/$} } lines('/proc/self/cgroup')) ? "the machine's" : 'its own');

fact('first process', join('', lines('/proc/1/cmdline')) =~ tr/\0/ /r);
/^Uid:\s*(.*)/ and fact('user of the first process', $1) for lines('/proc/1/status');
for my $process (1, 'self') {    # From 32 on, signals are the C library's own.
    /^(SigBlk|SigIgn):.*(.{8})$/ and fact("$1 of $process", hex($2) % 2**31) for lines("/proc/$process/status");
}
pipe(my $from, my $to);
fork or do { my $orphan = fork or exit; print $to "$orphan\n"; close $to; exit };
my $orphan = <$from> + 0;
wait;
for (1 .. 500) { -e "/proc/$orphan" ? select(undef, undef, undef, 0.01) : last }
fact('orphans', -e "/proc/$orphan" ? 'stay' : 'are reaped');

for (lines('/proc/self/mounts')) {
    my (undef, $path, $kind, $options) = split;
    my @flags = grep { /^(?:r[ow]|no(?:suid|exec|dev)|size=.*)$/ } split /,/, $options;
    fact("mount $path", join ' ', $kind, @flags);
}
for my $folder ('', qw(/dev /dev/pts /etc /logs /run)) { entry("$folder/$_") for names("$folder/") }
entry($_) for qw(/ /scratch/plain /scratch/locked /scratch/programs /home);
for (my @paths = ('/app'); my $path = shift @paths; ) {
    entry($path);
    my $time = (lstat $path)[9];
    fact("time of $path", $time < 1.5e9 ? $time : 'of the build');
    push @paths, map { "$path/$_" } names($path);
}
fact("/proc/$_", -d "/proc/$_" ? (names("/proc/$_") ? 'folder' : 'empty') : -c _ ? 'hidden' : 'file')
    for grep { !/^\d/ } names('/proc');
fact("/sys/$_", names("/sys/$_") ? 'folder' : 'empty') for names('/sys');
for my $path (qw(/etc/hosts /etc/hostname /etc/resolv.conf /proc/sys/kernel/hostname /dev/null)) {
    fact("writing $path", outcome(open(my $file, '>>', $path)));
}
fact("opening /dev/$_", outcome(open(my $file, '<', "/dev/$_"))) for qw(ptmx random zero full);
for my $folder (qw(/ /tmp /dev /dev/shm /scratch/plain /scratch/locked /scratch/programs)) {
    my $program = "$folder/probe$$";
    open(my $file, '>', $program) or fact("programs in $folder", "$!"), next;
    print $file "#!/bin/sh\n";
    close $file;
    chmod 0755, $program;
    fact("programs in $folder", outcome(system($program) == 0));
    unlink $program;
}
fact('renaming a folder of the image', outcome(rename('/usr/local/bin', '/usr/local/was')));
rename '/usr/local/was', '/usr/local/bin';

chomp(my ($host) = lines('/proc/sys/kernel/hostname'));
fact('host name', $host);
fact("text of /etc/$_", join ' ', sort map { split } lines("/etc/$_")) for qw(hostname resolv.conf);
fact("address of $_", join '.', unpack 'C4', scalar gethostbyname $_) for $host, 'localhost';
for (lines('/etc/hosts')) {
    my ($address, @names) = split;
    $address =~ s/::0$/::/;    # Docker's versions spell it in both ways.
    fact("hosts $address $_", 'listed') for @names;
}
fact('devices', join ' ', names('/sys/class/net'));
for my $name (qw(
    net/core/somaxconn net/ipv4/ip_forward net/ipv4/ip_local_port_range net/ipv4/ping_group_range
    net/ipv4/ip_unprivileged_port_start net/ipv6/conf/lo/disable_ipv6 kernel/shmmax kernel/sem
    kernel/domainname fs/mqueue/msg_max
)) { fact("setting $name", join '', lines("/proc/sys/$name")) }
my %sockets = (
    unix => [1, 1, 0], tcp => [2, 1, 0], udp => [2, 2, 0], ping => [2, 2, 1], raw => [2, 3, 1],
    tcp6 => [10, 1, 0], ping6 => [10, 2, 58], netlink => [16, 3, 0], packet => [17, 3, 0],
);
for my $kind (keys %sockets) {
    my ($family, $type, $protocol) = @{ $sockets{$kind} };
    fact("socket $kind", outcome(socket(my $socket, $family, $type, $protocol)));
}
socket(my $four, 2, 1, 0);
fact('port 80', outcome(bind $four, pack 'SnC4x8', 2, 80, 127, 0, 0, 1));
socket(my $six, 10, 1, 0);
fact('port on ::1', outcome(bind $six, pack 'Snx19Cx4', 10, 0, 1));
my $memory = shmget(0, 4096, 01600);
fact('shared memory', outcome(defined $memory && shmctl($memory, 0, 0)));

# By their numbers on x86-64 and on Arm, with arguments that change nothing.
my $is_arm = grep { /^CPU architecture/ } lines('/proc/cpuinfo');
my %calls = (
    'unshare of a user namespace' => [272, 97, 0x10000000], 'unshare of mounts' => [272, 97, 0x20000],
    'unshare of nothing' => [272, 97, 0], 'personality with no ASLR' => [135, 92, 0x40000],
    'ptrace of itself' => [101, 117, 0], keyctl => [250, 219, 0], io_uring => [425, 425, 0],
    'clone3' => [435, 435, 0], 'get_mempolicy' => [239, 236, 0], 'pidfd_open' => [434, 434, 1],
    'perf_event_open' => [298, 241, 0], 'inotify' => [294, 26, 0], 'getpriority' => [140, 141, 0],
);

for my $name (keys %calls) {
    my ($x86, $arm, $argument) = @{ $calls{$name} };
    fork or do { fact("call $name", outcome(syscall($is_arm ? $arm : $x86, $argument, 0, 0, 0, 0) != -1)); exit };
    wait;
}
