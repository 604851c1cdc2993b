#!/bin/sh
# Stands in for `dcb --json --Numeric OBJECT show dev NAME`: prints the file that the test wrote.
exec cat "$ROCECC_SYSFS/$3"
