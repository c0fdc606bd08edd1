# unframe.pl COMMAND...: become COMMAND, for a service that cannot close a command's input.
# Each piece of our input follows its size in four bytes, and an empty piece ends COMMAND's.
pipe my $reader, my $writer or die "pipe: $!\n";
if (fork // die "fork: $!\n") {
    open STDIN, '<&', $reader or die "dup: $!\n";
    exec {$ARGV[0]} @ARGV or die "$ARGV[0]: $!\n";
}
close $_ for $reader, STDOUT, STDERR;
select $writer;
$| = 1;
while (read(STDIN, my $header, 4) == 4) {
    read STDIN, my $piece, unpack 'N', $header or last;
    print $piece;
}
