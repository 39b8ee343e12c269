#!/bin/sh
# CTest hides the output of a program that passes, and with it the tests that it skipped.
grep -h -E '^(skipping: |skip )' "$1/Testing/Temporary/LastTest.log"
exit 0
