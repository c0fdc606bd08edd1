#!/bin/bash
source=$1
destination=$2

mkdir $destination
count=0
ls $source/*.txt | while read file; do
    cp $file $destination
    count=$((count + 1))
done
echo "copied $count files"
