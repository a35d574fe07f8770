"""Running a shell line so that any stage of a pipeline can fail it, and finding out which one did.

bash's own `pipefail` is not enough. It takes SIGPIPE for a failure, so `sort big | head && next` would never
run `next`. It also names no stage, and forgets a failure as soon as another command has run. So traps look at
the statuses after each pipeline, and end the shell if a stage has really failed.

A line with `||` handles failures itself, as in `grep x log | wc -l || true`, and a trap cannot see what
follows a pipeline. Such a line gets bash's `pipefail` too, and the traps act only on what it does not handle.
"""

import re
from collections.abc import Iterator

# DEBUG runs before each simple command, and also before the body of any other trap. So `step` sees every
# pipeline's statuses, and the last entries of `begun` are then its stages. `$_` is passed last to keep it.
_TRAPS = r"""
_callsheet_begun=() _callsheet_shell=$BASHPID _callsheet_steps=0 _callsheet_spared=-1
_callsheet_step() {
    [[ ${FUNCNAME[1]-} != _callsheet_* ]] || return 0
    if [[ $BASHPID != "$_callsheet_shell" ]]; then  # a subshell has no last command of ours
        _callsheet_shell=$BASHPID
        trap '_callsheet_exit $? "$_callsheet_report"' EXIT
    fi
    local stages=$(($# - 1)) at code early= name=
    _callsheet_report= _callsheet_code= _callsheet_stages=$stages _callsheet_steps=$((_callsheet_steps + 1))
    for ((at = 1; stages > 1 && at <= stages; at++)); do
        code=${!at}
        ((code != 0 && code != 141)) || continue
        if ((_callsheet_named && ${#_callsheet_begun[@]} >= stages)); then
            name=": ${_callsheet_begun[${#_callsheet_begun[@]} - stages + at - 1]:0:200}"
        fi
        _callsheet_report+="[callsheet: stage $at of $stages ended with status $code${name//$'\n'/ }]"$'\n'
        _callsheet_code=${_callsheet_code:-$code}
        ((at == stages)) || early=1
    done
    if [[ $early && ! -o pipefail ]]; then _callsheet_fail "$_callsheet_report" "$_callsheet_code"; fi
    ((${#_callsheet_begun[@]} < 256)) || _callsheet_begun=("${_callsheet_begun[@]:128}")
    _callsheet_begun+=("$BASH_COMMAND")
}
_callsheet_fail() {
    trap - DEBUG ERR RETURN
    _callsheet_report=
    printf %s "$1" >&2
    exit "$2"
}
_callsheet_error() {
    if [[ $1 ]]; then _callsheet_fail "$1" "$2"; fi
    # Only SIGPIPE is left. Under `set -e` it cuts the line short, which must not pass for success.
    if [[ $_callsheet_stages != 1 && ! -o errexit ]]; then _callsheet_spared=$_callsheet_steps; fi
}
_callsheet_exit() {
    if [[ $1 != 0 && $2 ]]; then _callsheet_fail "$2" "$1"; fi
    trap - DEBUG ERR RETURN
    if (($1 == 141 && _callsheet_spared + 1 == _callsheet_steps)); then exit 0; fi
    exit "$1"
}
set -o functrace -o errtrace
trap : RETURN
trap '_callsheet_error "$_callsheet_report" "$_callsheet_code" "$_"' ERR
trap '_callsheet_step "${PIPESTATUS[@]}" "$_"' DEBUG
"""
# DEBUG does not see a stage such as `(...)` or `while ...` begin, so then stages are known only by number.
_COMPOUND_STAGE = re.compile(
    r"(?:\)|[;\n]\s*(?:\}|done|fi|esac)|\]\])\s*+(?:[\d&]?[<>][^|;\n]{0,200})?\|(?!\|)"
    r"|(?<!\|)\|&?\s*(?:[({]|\[\[|(?:while|until|for|if|case)\b)"
)
_REPORT = re.compile(r"\[callsheet: (stage \d+ of \d+ ended with status \d+)(?:: (.*))?\]$", re.M)


def pipefail_argv(line: str) -> tuple[str, ...]:
    if "|" not in line:
        return "bash", "-c", line
    setup = f"_callsheet_named={int(not _COMPOUND_STAGE.search(line))}\n"
    if "||" in line:
        setup += "set -o pipefail\n"
    # The traps come as an argument, so that bash's messages count the user's own lines. A last command
    # follows the line, since an EXIT trap of ours would take the place of the user's.
    script = f'eval "shift; $1"; {{ :; {line}\n\n}}; _callsheet_exit $? "$_callsheet_report"'
    return "bash", "-c", script, "bash", setup + _TRAPS


def failed_stages(stderr: str) -> Iterator[str]:
    """Yield a phrase for each stage that the traps have reported."""
    for which, command in _REPORT.findall(stderr):
        yield f"{which}: {command}" if command else which


def without_reports(text: str) -> str:
    return _REPORT.sub("", text)
