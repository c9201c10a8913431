# A task script: packs each directory below this one, and then checks the archives.
#
#   ptaskd run archive.sh -n 4
set -euo pipefail
shopt -s nullglob

pack() { tar -czf "$dest/$1.tgz" -- "$1"; }

register_tasks() {
    local dest=archives directory archive
    mkdir -p "$dest"
    for directory in */; do
        if [[ $directory != "$dest/" ]]; then
            run_task "pack ${directory%/}" pack "${directory%/}"
        fi
    done
    wait
    for archive in "$dest"/*.tgz; do
        run_task "check $archive" gzip --test "$archive"
    done
}
