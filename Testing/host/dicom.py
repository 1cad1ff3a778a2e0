"""The members of Slicer's DICOM database and indexer that the panels use."""

import shutil
import tempfile
from pathlib import Path

import pydicom


class Database:
    isOpen = True

    def __init__(self):
        self.files = {}
        self.headers = {}  # By path. Like the real index, it outlasts the files.
        self.directory = tempfile.TemporaryDirectory(prefix="spaem-database-")

    def fileForInstance(self, uid, /):
        return self.files.get(uid, "")

    def seriesForFile(self, path, /):
        return self.headers[path].SeriesInstanceUID

    def filesForSeries(self, uid, /):
        return tuple(path for path in self.files.values() if self.seriesForFile(path) == uid)

    def studyForSeries(self, uid, /):
        return self.headers[self.filesForSeries(uid)[0]].get("StudyInstanceUID")

    def seriesForStudy(self, uid, /):
        headers = self.headers.values()
        return tuple({header.SeriesInstanceUID for header in headers if header.get("StudyInstanceUID") == uid})

    def imagesCount(self):
        return len(self.files)


class ctkDICOMIndexer:
    def addListOfFiles(self, database, files, copy, /):
        for file in files:
            header = pydicom.dcmread(file, stop_before_pixels=True)
            uid = header.SOPInstanceUID
            database.files[uid] = str(shutil.copy(file, Path(database.directory.name, uid)) if copy else file)
            database.headers[database.files[uid]] = header

    def waitForImportFinished(self):
        pass
