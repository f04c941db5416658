#!/bin/sh
# Names the system packages that building Tonnage needs and this machine lacks.
python=${1:-python3}
missing=

need() {
    echo "Missing: $1" >&2
    missing="$missing $2"
}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    need "Python 3.11 or newer as $python (choose another with: make PYTHON=python3.12)" python3
else
    "$python" -c 'import ensurepip' 2>/dev/null || need "Python's venv module" python3-venv
    "$python" -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ||
        need "Python's headers" python3-dev
fi
printf '#include <atomic>\n#include <bit>\nvoid f(std::atomic<int>& a) { a.wait(std::bit_cast<int>(1.0f)); }\n' |
    "${CXX:-c++}" -std=c++20 -fsyntax-only -x c++ - 2>/dev/null || need "a C++20 compiler (GCC 11 or newer)" g++

[ -z "$missing" ] && exit 0
echo "On Debian or Ubuntu: sudo apt-get install$missing" >&2
exit 1
