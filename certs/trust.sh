#!/bin/sh
# Makes this machine or image trust Postern's CA. It is what `postern ca trust` runs.
set -eu

usage() {
    cat >&2 <<EOF
usage: $0 CA_FILE [system] [java] [chromium]

CA_FILE is Postern's ca.crt. Without a store named, every store found here is updated.
  system    Debian, Ubuntu, Alpine, Fedora and RHEL; needs root
  java      the JDK in JAVA_HOME, or else the one on PATH
  chromium  the NSS database of the user who runs this; needs certutil
EOF
    exit 2
}

fail() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null 2>&1
}

# The stores take one certificate at a time, and ca.crt holds two while an imported CA is replaced.
# Each is named by its content, so that a second run changes nothing.
split_certificates() {
    [ -r "$1" ] || fail "cannot read $1"
    if grep -q 'PRIVATE KEY' "$1"; then
        fail "$1 holds a private key, which must never enter a sandbox: use ca.crt"
    fi
    tr -cd '\n -~' <"$1" | (cd "$work" && awk '
        { gsub(/^ +| +$/, "") }
        /^-----BEGIN CERTIFICATE-----$/ { file = ++count ".pem" }
        file { print > file }
        /^-----END CERTIFICATE-----$/ { file = "" }')
    [ -e "$work/1.pem" ] || fail "$1 holds no PEM certificate"
    for pem in "$work"/*.pem; do
        mv "$pem" "$work/postern-$(sha256sum <"$pem" | cut -c 1-12).crt"
    done
}

trust_system() {
    [ "$(id -u)" = 0 ] || fail "the system store needs root"
    # Where `postern session env` points every client, unless it is told otherwise.
    bundle=/etc/ssl/certs/ca-certificates.crt
    if has update-ca-trust; then
        install -m 644 "$work"/*.crt /etc/pki/ca-trust/source/anchors/
        update-ca-trust extract
        mkdir -p "${bundle%/*}"
        [ -e "$bundle" ] || ln -s /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem "$bundle"
    elif has update-ca-certificates; then
        mkdir -p /usr/local/share/ca-certificates
        install -m 644 "$work"/*.crt /usr/local/share/ca-certificates/
        update-ca-certificates >/dev/null
    else
        fail "install the ca-certificates package first"
    fi
}

trust_java() {
    has "$keytool" || fail "keytool not found: install a JDK, or set JAVA_HOME"
    # Java 8 lacks keytool's -cacerts, so ask where the store is.
    home=$("${keytool%keytool}java" -XshowSettings:properties -version 2>&1 | sed -n 's/^ *java\.home = //p')
    for crt in "$work"/*.crt; do
        set -- -keystore "$home/lib/security/cacerts" -storepass changeit -alias "$(basename "$crt" .crt)"
        "$keytool" -list "$@" >/dev/null 2>&1 || "$keytool" -importcert -noprompt -file "$crt" "$@"
    done
}

trust_chromium() {
    has certutil || fail "certutil not found: install libnss3-tools (Debian) or nss-tools (Alpine, Fedora)"
    # Chromium has moved its database, but every version prefers the old place if that exists.
    database=$HOME/.pki/nssdb
    newer=${XDG_DATA_HOME:-$HOME/.local/share}/pki/nssdb
    if [ ! -d "$database" ] && [ -d "$newer" ]; then
        database=$newer
    fi
    mkdir -p "$database"
    [ -e "$database/cert9.db" ] || certutil -d "sql:$database" -N --empty-password
    for crt in "$work"/*.crt; do
        certutil -d "sql:$database" -A -t C,, -n "$(basename "$crt" .crt)" -i "$crt"
    done
}

[ $# -ge 1 ] || usage
case $1 in -*) usage ;; esac
keytool=${JAVA_HOME:+$JAVA_HOME/bin/}keytool
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
split_certificates "$1"
shift

if [ $# = 0 ]; then
    set -- system
    if has "$keytool"; then set -- "$@" java; fi
    if has certutil || has chromium || has chromium-browser || has google-chrome; then
        set -- "$@" chromium
    fi
fi
for store in "$@"; do
    case $store in system | java | chromium) ;; *) usage ;; esac
done
for store in "$@"; do
    "trust_$store"
    echo "$store: trusts Postern's CA"
done
