# Functions for the other scripts in this folder, which load this file with `source`.

launch_dir=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
middleware_dir=$(realpath -m "$launch_dir/../megatron_rl/inference/servers/vllm_middleware")

# fail MESSAGE: print an error, and end the script with status 2.
fail() {
  echo "error: $1" >&2
  exit 2
}

# split_options VARIABLE: split that variable's value into the array `options`. Quotes and
# backslashes keep words together, as in a shell. Nothing is expanded or run.
split_options() {
  options=()
  xargs true <<<"${!1:-}" || fail "cannot split $1 into words: check that its quotes are closed"
  mapfile -d '' -t options < <(xargs --no-run-if-empty printf '%s\0' <<<"${!1:-}")
}

# container_options IMAGE FOLDER...: set the array `container` to the srun options that run a step
# in that Pyxis image, or to nothing if IMAGE is empty. The container sees the working directory,
# these scripts, each FOLDER and CONTAINER_MOUNTS.
container_options() {
  container=()
  [[ -n $1 ]] || return 0
  local folder mounts=$PWD:$PWD
  for folder in "$launch_dir" "${@:2}"; do
    [[ $folder/ == "$PWD"/* ]] || mounts+=,$folder:$folder
  done
  container=(
    --container-image "$1"
    --container-mounts "$mounts${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}"
    --container-workdir "$PWD"
  )
}
