//! Downloads pinned conda-forge packages and takes the programs out of them.

use std::{
    env::consts::{ARCH, OS},
    fs::{self, File},
    io::{self, BufReader, Read, Seek, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rattler_conda_types::{Channel, ChannelConfig, Subdir};
use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

use super::{API_SERVER, ETCD, KCM, KUBECTL, Release, SCHEDULER, is_executable};

const CHANNEL: &str = "conda-forge";

struct Package {
    release: Release,
    platform: Subdir,
    file: &'static str,
    sha256: &'static str,
    programs: &'static [&'static str],
}

const PACKAGES: &[Package] = &[
    Package {
        release: Release::V1_34,
        platform: Subdir::Linux64,
        file: "etcd-3.4.16-ha8f183a_0.tar.bz2",
        sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
        programs: &[ETCD],
    },
    Package {
        release: Release::V1_34,
        platform: Subdir::Linux64,
        file: "kubernetes-server-1.34.3-h6950dcc_0.conda",
        sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
        programs: &[API_SERVER, KCM, SCHEDULER],
    },
    Package {
        release: Release::V1_34,
        platform: Subdir::Linux64,
        file: "kubernetes-client-1.34.3-h6950dcc_0.conda",
        sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
        programs: &[KUBECTL],
    },
    Package {
        release: Release::V1_31,
        platform: Subdir::Linux64,
        file: "kubernetes-server-1.31.4-h6d84b8b_0.conda",
        sha256: "ff4ff75dcfa1b8642d89129c31eca5b10898364553d1e4a8815766a5e8a636f8",
        programs: &[API_SERVER, KCM, SCHEDULER],
    },
    Package {
        release: Release::V1_31,
        platform: Subdir::Linux64,
        file: "kubernetes-client-1.31.4-h6d84b8b_0.conda",
        sha256: "88cc0f8eec6115f9139d5d30ebad3f3e1c67480bb327ace3e45e1853258b5a56",
        programs: &[KUBECTL],
    },
];

/// Puts the program `name`, and the others of its package, into `cache`.
pub(super) fn fetch(name: &str, release: Release, cache: &Path) -> Result<()> {
    let package = PACKAGES
        .iter()
        .filter(|package| package.release == release)
        .find(|package| Some(package.platform) == Subdir::current() && package.programs.contains(&name))
        .with_context(|| format!("it is not on PATH, and no download is pinned for {OS} on {ARCH}"))?;
    let lock =
        fs::create_dir_all(cache).and_then(|()| File::create(cache.join(format!("{}.lock", package.file))));
    let lock = lock.with_context(|| format!("cannot write to {}", cache.display()))?;
    lock.lock().context("cannot lock the cache")?;
    if is_executable(&cache.join(name)) {
        // Another process fetched it while this one waited for the lock.
        return Ok(());
    }
    let channel = Channel::from_str(CHANNEL, &ChannelConfig::default_with_root_dir(cache.to_owned()))?;
    let url = channel.platform_url(package.platform).join(package.file)?;
    eprintln!("Fetching {} from {CHANNEL} into {}", package.file, cache.display());
    install(package, url.as_str(), cache).with_context(|| format!("fetching {url} failed"))
}

fn install(package: &Package, url: &str, cache: &Path) -> Result<()> {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(shoal_connection::provider());
    let agent = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_per_read(Some(Duration::from_secs(120)))
        .build()
        .new_agent();
    let body = agent.get(url).call()?.into_body();
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style);
    let archive = verified(package, bar.wrap_read(body.into_reader()), cache);
    bar.finish_and_clear();
    unpack(package, archive?, cache)
}

/// Saves a download in a file without a name, and returns it only if its checksum is the pinned one.
fn verified(package: &Package, mut download: impl Read, cache: &Path) -> Result<File> {
    let mut file = tempfile::tempfile_in(cache)?;
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; 1 << 16]);
    while let count @ 1.. = download.read(&mut buffer)? {
        hash.update(&buffer[..count]);
        file.write_all(&buffer[..count])?;
    }
    let actual = hex::encode(hash.finalize());
    ensure!(actual == package.sha256, "its SHA-256 is {actual}, not the pinned {}", package.sha256);
    file.rewind()?;
    Ok(file)
}

fn unpack(package: &Package, archive: File, cache: &Path) -> Result<()> {
    let archive = BufReader::new(archive);
    match package.file.strip_suffix(".conda") {
        Some(file_stem) => {
            let mut zip = zip::ZipArchive::new(archive)?;
            extract(package, zstd::Decoder::new(zip.by_name(&format!("pkg-{file_stem}.tar.zst"))?)?, cache)
        }
        None => extract(package, bzip2::bufread::MultiBzDecoder::new(archive), cache),
    }
}

fn extract(package: &Package, tar: impl Read, cache: &Path) -> Result<()> {
    let mut missing = package.programs.to_vec();
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        let Some(index) = missing.iter().position(|name| path == Path::new("bin").join(name)) else {
            continue;
        };
        let target = cache.join(missing.swap_remove(index));
        // Others look without the lock, so a program gets its name only once it is whole.
        let partial = target.with_extension("partial");
        let mut file = File::create(&partial)?;
        io::copy(&mut entry, &mut file)?;
        file.set_permissions(PermissionsExt::from_mode(0o755))?;
        file.sync_all()?;
        drop(file);
        fs::rename(partial, target)?;
        if missing.is_empty() {
            return Ok(());
        }
    }
    bail!("the package lacks {}", missing.join(" and "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive_with_etcd(content: &[u8]) -> Vec<u8> {
        let mut tar = tar::Builder::new(bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast()));
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, "bin/etcd", content).unwrap();
        tar.into_inner().unwrap().finish().unwrap()
    }

    #[test]
    fn only_the_pinned_archive_is_unpacked() {
        let cache = tempfile::tempdir().unwrap();
        let (genuine, forged) = (archive_with_etcd(b"genuine"), archive_with_etcd(b"forged"));
        let package = Package { sha256: hex::encode(Sha256::digest(&genuine)).leak(), ..PACKAGES[0] };

        let refusal = verified(&package, forged.as_slice(), cache.path()).unwrap_err().to_string();
        assert!(refusal.contains(&format!("not the pinned {}", package.sha256)), "{refusal}");
        assert_eq!(fs::read_dir(&cache).unwrap().count(), 0);

        let archive = verified(&package, genuine.as_slice(), cache.path()).unwrap();
        unpack(&package, archive, cache.path()).unwrap();
        assert!(is_executable(&cache.path().join(ETCD)));
        assert_eq!(fs::read(cache.path().join(ETCD)).unwrap(), b"genuine");
    }
}
