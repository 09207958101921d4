//! Finds a data set's pictures, and what each one shows.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use corten::Result;
use corten_ir::{bail, ensure, error};
use walkdir::WalkDir;

use crate::classes::is_background;
use crate::text::{counted, some_of};
use crate::text_file::read_lines;

/// Files with other extensions are not meant as pictures. Those that Corten cannot decode are reported.
const EXTENSIONS: [&str; 16] =
    ["jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm", "heic", "avif", "jxl", ""];

pub(super) struct Dataset {
    /// Each picture, and its class as the data set spells it.
    pub samples: Vec<(PathBuf, String)>,
    /// Files that are no pictures, or that lie in no class's folder.
    pub skipped: Vec<PathBuf>,
    /// All classes, even those of empty folders.
    spellings: BTreeSet<String>,
}

impl Dataset {
    /// One folder for each class.
    pub fn of_folders(root: &Path) -> Result<Self> {
        let (pictures, mut skipped, spellings) = walk(root)?;
        let mut samples = Vec::new();
        for path in pictures {
            match path.strip_prefix(root).ok().and_then(Path::parent).and_then(|inner| inner.iter().next()) {
                Some(folder) => samples.push((path.clone(), folder.to_string_lossy().into_owned())),
                None => skipped.push(path),
            }
        }
        let advice = "put them in one folder for each class, or name their classes with --list";
        ensure!(!samples.is_empty(), Input, "{} has no pictures in folders of its own: {advice}", root.display());
        Ok(Self { samples, skipped, spellings })
    }

    /// Lines of a picture's path and its class; or of classes alone, for the pictures in the order of their names.
    pub fn of_list(root: &Path, list: &Path) -> Result<Self> {
        let mut lines = read_lines(list)?;
        lines.retain(|line| !line.is_empty());
        let (title, has_paths) = (list.display(), lines.iter().take(2).any(|line| split(line).is_some()));
        ensure!(!lines.is_empty(), Input, "{title} is empty");
        let samples: Vec<(PathBuf, String)> = if has_paths {
            let header = usize::from(split(&lines[0]).is_none());
            let sample = |line: &String| {
                let (path, class) =
                    split(line).ok_or_else(|| error!(Input, "{title}: {line:?} is not a picture and its class"))?;
                Ok((root.join(path.replace('\\', "/")), class.to_owned()))
            };
            lines[header..].iter().map(sample).collect::<Result<_>>()?
        } else {
            let (pictures, given) = (walk(root)?.0, counted(lines.len(), "line"));
            let found = counted(pictures.len(), "picture");
            ensure!(pictures.len() == lines.len(), Input, "{title} names no files, and has {given} for {found}");
            pictures.into_iter().zip(lines).collect()
        };
        Ok(Self { spellings: samples.iter().map(|(_, class)| class.clone()).collect(), samples, skipped: Vec::new() })
    }

    /// Whether a file lists pictures with their classes, and not the classes' names.
    pub fn is_list(path: &Path) -> bool {
        path.is_file() && read_lines(path).is_ok_and(|lines| lines.iter().take(2).any(|line| split(line).is_some()))
    }

    /// The model's class for each spelling, and in words how it was told.
    pub fn classes(
        &self,
        count: usize,
        labels: Option<&[String]>,
        offset: i64,
    ) -> Result<(HashMap<&str, usize>, String)> {
        let spellings = || self.spellings.iter().map(String::as_str);
        let used = BTreeSet::from_iter(self.samples.iter().map(|(_, class)| class.as_str()));
        let index = labels.map(Index::of);
        let by_label = |spelling: &str| index.as_ref().map_or(&[][..], |index| index.find(spelling));
        let unknown = Vec::from_iter(used.iter().copied().filter(|spelling| by_label(spelling).is_empty()));
        let numbers: Option<Vec<_>> = used.iter().map(|&it| Some((it, it.parse::<i64>().ok()?))).collect();
        let first_real = labels.map_or(0, |labels| i64::from(is_background(&labels[0])));
        let shifted = if offset == 0 { String::new() } else { format!(", plus {offset}") };
        let (numbers, how) = match numbers {
            _ if unknown.is_empty() => {
                ensure!(offset == 0, Input, "--offset is for numbered classes, and these were found among the labels");
                let only = |spelling: &&str| by_label(spelling).len() == 1;
                if let Some(spelling) = used.iter().find(|spelling| !only(spelling)) {
                    bail!(
                        Input,
                        "{spelling:?} is the label of classes {:?}: use its number instead",
                        by_label(spelling)
                    );
                }
                return Ok((used.iter().map(|&it| (it, by_label(it)[0])).collect(), "by their labels".to_owned()));
            }
            Some(numbers) => (numbers, format!("by their numbers{shifted}")),
            None if unknown.len() < used.len() => {
                bail!(Input, "no label matches {}: rename them, or add them to the labels", some_of(&unknown, 5))
            }
            None if offset != 0 || self.spellings.len() as i64 + first_real == count as i64 => {
                let start = if offset == 0 { first_real } else { 0 };
                let after = if start > 0 { ", after the background" } else { "" };
                (
                    spellings().zip(start..).collect(),
                    format!("by the alphabetical order of their names{shifted}{after}"),
                )
            }
            None => {
                let (own, names) = (self.spellings.len(), some_of(&unknown, 3));
                let advice = match labels {
                    _ if own + 1 == count => "if its first is a background, add --offset 1",
                    Some(_) => "and no label matches",
                    None => "give its classes' names with --labels",
                };
                bail!(
                    Input,
                    "cannot tell which classes are {names}: there are {own}, and the model has {count}; {advice}"
                )
            }
        };
        let place = |(spelling, number): (&'_ str, i64)| {
            let class = usize::try_from(number.saturating_add(offset)).ok().filter(|&class| class < count);
            let advice = "--offset shifts them";
            class.ok_or_else(|| {
                error!(Input, "class {spelling:?}{shifted} is not among the model's 0 to {}; {advice}", count - 1)
            })
        };
        Ok((numbers.into_iter().map(|pair| Ok((pair.0, place(pair)?))).collect::<Result<_>>()?, how))
    }
}

/// The pictures under `root` in the order of their names, its other files, and the names of its own folders.
fn walk(root: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>, BTreeSet<String>)> {
    let (mut pictures, mut others, mut folders) = (Vec::new(), Vec::new(), BTreeSet::new());
    // File managers and archivers leave these behind.
    let is_litter = |name: &str| name.starts_with('.') || ["__MACOSX", "Thumbs.db", "desktop.ini"].contains(&name);
    let entries = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| entry.depth() == 0 || !is_litter(&entry.file_name().to_string_lossy())) {
        let path = match &entry {
            Ok(entry) if entry.file_type().is_dir() => {
                folders.extend((entry.depth() == 1).then(|| entry.file_name().to_string_lossy().into_owned()));
                continue;
            }
            Ok(entry) => entry.path().to_owned(),
            // A link to nothing is one unreadable picture among others.
            Err(cause) if let Some(link) = cause.path().filter(|path| cause.depth() > 0 && !path.exists()) => {
                link.into()
            }
            Err(cause) => bail!(Io, "cannot list the pictures: {cause}"),
        };
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        if EXTENSIONS.contains(&extension.as_str()) { pictures.push(path) } else { others.push(path) }
    }
    Ok((pictures, others, folders))
}

/// Splits a line where the picture's extension ends, as both its path and its class may hold spaces and commas.
fn split(line: &str) -> Option<(&str, &str)> {
    const SEPARATORS: [char; 5] = [' ', '\t', ',', ';', '"'];
    let is_picture = |path: &str| {
        path.rsplit_once('.').is_some_and(|(_, end)| !end.is_empty() && EXTENSIONS.contains(&&*end.to_lowercase()))
    };
    let end = line.match_indices(SEPARATORS).map(|(at, _)| at).find(|&at| is_picture(&line[..at]))?;
    Some((line[..end].trim_start_matches('"'), line[end..].trim_matches(SEPARATORS))).filter(|(_, it)| !it.is_empty())
}

/// The classes under each whole label, and under each part of one such as `n01440764 tench, Tinca tinca`.
struct Index([HashMap<String, Vec<usize>>; 2]);

fn plain(name: &str) -> String {
    name.trim().to_lowercase().replace(['_', '-'], " ")
}

impl Index {
    fn of(labels: &[String]) -> Self {
        let [mut whole, mut parts]: [HashMap<String, Vec<usize>>; 2] = Default::default();
        for (class, label) in labels.iter().enumerate() {
            whole.entry(plain(label)).or_default().push(class);
            let is_code = |&(word, _): &(&str, &str)| word.starts_with('n') && word[1..].parse::<u32>().is_ok();
            let (code, names) = label.split_once([' ', '\t', ':']).filter(is_code).unwrap_or(("", label));
            for part in BTreeSet::from_iter(names.split(',').chain([code]).map(plain)) {
                parts.entry(part).or_default().push(class);
            }
        }
        Self([whole, parts])
    }

    fn find(&self, spelling: &str) -> &[usize] {
        self.0.iter().find_map(|classes| classes.get(&plain(spelling))).map_or(&[], Vec::as_slice)
    }
}
