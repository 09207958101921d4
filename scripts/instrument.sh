# instrument FLAGS [PACKAGE MORE-FLAGS]
#
# Has cargo give FLAGS to the workspace's own crates, and MORE-FLAGS to one of them. Unlike RUSTFLAGS, this shares the
# dependencies with an ordinary build. Cargo keeps each wrapper's artifacts apart by its path.
instrument() {
    local folder=${CARGO_TARGET_DIR:-target}/wrappers
    mkdir -p "$folder"
    RUSTC_WORKSPACE_WRAPPER=$(realpath "$folder")/$(cksum <<< "$*" | tr ' ' -)
    export RUSTC_WORKSPACE_WRAPPER
    cat > "$RUSTC_WORKSPACE_WRAPPER" <<END
#!/bin/sh
case \$CARGO_CRATE_NAME in "" | build_script_*) exec "\$@" ;; esac
[ "\$CARGO_PKG_NAME" = "${2:-}" ] && set -- "\$@" ${3:-}
RUSTC_BOOTSTRAP=1 exec "\$@" $1
END
    chmod +x "$RUSTC_WORKSPACE_WRAPPER"
}
