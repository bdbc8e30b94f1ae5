#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    if cfg!(target_feature = "crt-static") {
        use_built_in_lookups();
    }
    postern::cli::main()
}

/// A static glibc can crash in the modules that `nsswitch.conf` names, as they are built for
/// the machine's own glibc.
#[allow(unsafe_code)]
fn use_built_in_lookups() {
    #[cfg(target_env = "gnu")]
    for (database, sources) in [(c"passwd", c"files"), (c"hosts", c"files dns")] {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                sources: *const libc::c_char,
            ) -> libc::c_int;
        }
        // SAFETY: both strings end in NUL and are never freed, and no other thread runs yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}
