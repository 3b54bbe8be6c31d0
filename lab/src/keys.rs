//! Keys and certificates, made afresh with `openssl`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::output_of;

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes";

fn openssl(dir: &Path, arguments: &str) {
    output_of(Command::new("openssl").current_dir(dir).args(arguments.split(' ')));
}

/// Writes `ca.crt` and `ca.key`.
pub(crate) fn make_authority(dir: &Path) {
    openssl(dir, &format!("req -x509 {NEW_KEY} -days 2 -subj /CN=lab -keyout ca.key -out ca.crt"));
}

/// Writes `NAME.crt` and `NAME.key`, signed by the folder's authority, for names such as `DNS:localhost,IP:127.0.0.1`.
pub(crate) fn issue(dir: &Path, name: &str, alternative_names: &str) {
    let extensions = format!("subjectAltName={alternative_names}\nextendedKeyUsage=serverAuth,clientAuth\n");
    fs::write(dir.join("extensions"), extensions).expect("a scratch file");
    openssl(dir, &format!("req {NEW_KEY} -subj /CN={name} -keyout {name}.key -out request"));
    openssl(
        dir,
        &format!(
            "x509 -req -in request -CA ca.crt -CAkey ca.key -CAcreateserial -days 2 -extfile extensions -out {name}.crt"
        ),
    );
}

pub(crate) fn random_token() -> String {
    output_of(Command::new("openssl").args(["rand", "-hex", "16"])).trim().to_owned()
}
