# Runs jobs side by side, for the scripts that source it. Each job's output is shown whole, once it has ended.

job_logs=$(mktemp -d)
declare -A job_ids
# Each job then has a process group of its own, so a failure can end all that the others have started.
set -m
trap 'for id in "${job_ids[@]}"; do kill -- "-$id" 2>/dev/null || true; done; rm -r "$job_logs"' EXIT

# usage: start COMMAND...
start() {
  for command in "$@"; do
    (
      SECONDS=0
      "$command"
      echo "$command took $SECONDS s"
    ) </dev/null >"$job_logs/${command##*/}" 2>&1 &
    job_ids[$command]=$!
  done
}

# usage: finish COMMAND...
finish() {
  for command in "$@"; do
    local status=0
    wait "${job_ids[$command]}" || status=$?
    unset "job_ids[$command]"
    echo "==== $command"
    cat "$job_logs/${command##*/}"
    if [ $status != 0 ]; then
      echo "error: $command failed" >&2
      exit $status
    fi
  done
}
