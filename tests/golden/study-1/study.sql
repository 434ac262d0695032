BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'search');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MINIMIZE',1,0);
INSERT INTO "study_directions" VALUES(2,'MINIMIZE',1,1);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'blockloom','{"format_version": 1, "space": {"objectives": "247ad52236490f7126c5130b", "constraints": "010f74c086d61d74091c17d8", "training": "ac0782ac59ed9dd6eb80c987", "learning_rates": "de5b600e974cbc08d4a75a7b", "base": "1476501321a847a81a8e207c", "vary": "9ca5b8907e846fd20395d302", "task": "61b297e1f60179ac5549e6c5"}}');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'num_layers',3.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 1, "high": 4}}');
INSERT INTO "trial_params" VALUES(2,1,'blocks.ssm.state_size',1.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 1}}');
INSERT INTO "trial_params" VALUES(3,2,'num_layers',2.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 1, "high": 4}}');
INSERT INTO "trial_params" VALUES(4,2,'blocks.ssm.state_size',0.0,'{"name": "IntDistribution", "attributes": {"log": false, "step": 1, "low": 0, "high": 1}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'worker','"46f9e9f37e294273bb24db7797a9ce35"');
INSERT INTO "trial_user_attributes" VALUES(2,1,'start','{"design": "0b294ef306bd36e22aaeb0cc", "metrics": {"parameters": 6016, "active_parameters": 6016, "cache_bytes": 263936}, "dropped": {}}');
INSERT INTO "trial_user_attributes" VALUES(3,1,'outcome','{"status": "complete", "metrics": {"parameters": 6016, "active_parameters": 6016, "cache_bytes": 263936, "loss": 2.5310227846529703, "accuracy": 0.12701121404193078, "test_loss": 2.530390110322756, "test_accuracy": 0.1348122866894198}, "learning_rate": 0.01, "curve": [2.717049489423509, 2.6249512477597627, 2.5582222196894238, 2.5310227846529703], "note": "", "seconds": 2.12, "machine": ""}');
INSERT INTO "trial_user_attributes" VALUES(4,2,'worker','"46f9e9f37e294273bb24db7797a9ce35"');
INSERT INTO "trial_user_attributes" VALUES(5,2,'start','{"design": "18cbe9723c9363b83bc31d38", "metrics": {"parameters": 3600, "active_parameters": 3600, "cache_bytes": 262784}, "dropped": {}}');
INSERT INTO "trial_user_attributes" VALUES(6,2,'outcome','{"status": "complete", "metrics": {"parameters": 3600, "active_parameters": 3600, "cache_bytes": 262784, "loss": 2.543053026724768, "accuracy": 0.1318868844466114, "test_loss": 2.54553228236012, "test_accuracy": 0.1250609458800585}, "learning_rate": 0.01, "curve": [2.7362466976736766, 2.643055789822895, 2.5706941036408497, 2.543053026724768], "note": "", "seconds": 0.44, "machine": ""}');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,2.53102278465297025888e+00,'FINITE');
INSERT INTO "trial_values" VALUES(2,1,1,263936.0,'FINITE');
INSERT INTO "trial_values" VALUES(3,2,0,2.54305302672476818415e+00,'FINITE');
INSERT INTO "trial_values" VALUES(4,2,1,262784.0,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2027-01-02 14:28:35.345906','2027-01-02 14:28:37.574911');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2027-01-02 14:28:37.720657','2027-01-02 14:28:38.217988');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
